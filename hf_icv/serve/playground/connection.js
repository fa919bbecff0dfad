// Says when the server is away, or has been restarted, and keeps what is typed meanwhile.
() => {
  const banner = Object.assign(document.createElement("p"), { id: "connection", role: "status" });
  document.body.prepend(banner);
  let run, news = "";

  async function watch() {
    try {
      const response = await fetch("gradio_api/app_id", { cache: "no-store" });
      if (response.status === 401) {
        banner.textContent = "The server was restarted with another key. Reload the page to enter it.";
        return;
      }
      if (!response.ok) throw new Error(response.statusText);
      const now = await response.text();
      if ((run ??= now) !== now) return location.reload();
      if ((sessionStorage.run ?? now) !== now) news = "The server was restarted, so the chat and any running fit are gone.";
      sessionStorage.run = now;
      banner.textContent = news;
    } catch {
      banner.textContent = "The server cannot be reached. What you typed is kept, and the page keeps trying.";
    }
    setTimeout(watch, 2000);
  }
  // Once its connection is lost, Gradio runs none of its listeners, those of keep_in_browser among them.
  addEventListener("input", ({ target }) => {
    const field = target.closest("[id^='hf_icv.']");
    const value = { checkbox: target.checked, number: target.valueAsNumber, range: target.valueAsNumber }[target.type];
    if (field) localStorage[field.id] = JSON.stringify(value ?? target.value);
  });
  banner.onclick = () => (banner.textContent = news = "");
  watch();
}
