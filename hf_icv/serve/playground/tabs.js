// From the ids in each group of tabs, the update that opens the one that was open when the page was left.
(groups) => {
  const selected = () => [...document.querySelectorAll("[role=tab][aria-selected=true]")].map((tab) => tab.dataset.tabId);
  addEventListener("pagehide", () => (sessionStorage["hf_icv.tabs"] = JSON.stringify(selected())));
  const open = JSON.parse(sessionStorage["hf_icv.tabs"] ?? "[]");
  const later = groups.map((ids) => ids.slice(1).find((id) => open.includes(id))); // the first is open already
  const updates = later.map((id) => ({ __type__: "update", ...(id && { selected: id }) }));
  return updates.length > 1 ? updates : updates[0];
}
