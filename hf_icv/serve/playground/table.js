// The table of pairs. Gradio's Dataframe loses the first key typed in a cell, and pastes many rows into one.
const WIDTH = 3, FEWEST_ROWS = 6;
const body = element.querySelector("tbody");
const headings = [...element.querySelectorAll("th[scope]")].map((heading) => heading.textContent);
const cells = () => [...body.querySelectorAll("textarea")];

function cell(row, column) {
  while (body.rows.length <= row) {
    const added = body.insertRow(), number = body.rows.length;
    added.insertCell().textContent = number;
    for (const heading of headings) {
      added.insertCell().append(Object.assign(document.createElement("textarea"), { ariaLabel: `${heading} ${number}`, rows: 1 }));
    }
  }
  return body.rows[row].querySelectorAll("textarea")[column];
}

function fill(rows, top, left) {
  rows.forEach((row, down) => row.forEach((text, right) => (cell(top + down, left + right).value = text)));
  publish();
}

function publish() {
  const rows = [...body.rows].map((row) => [...row.querySelectorAll("textarea")].map((area) => area.value));
  const used = rows.slice(0, rows.findLastIndex((row) => row.some(Boolean)) + 1);
  cell(Math.max(used.length, FEWEST_ROWS - 1), 0); // there is always an empty row to go on in
  props.value = JSON.stringify(used);
  localStorage["hf_icv.table"] = props.value;
}

// Spreadsheets put a cell in quotes if it has a line break or a tab.
function parse(text) {
  const rows = [[]];
  for (const [, quoted, bare, end] of `${text.replace(/\r?\n$/, "")}\n`.matchAll(/(?:"((?:[^"]|"")*)"|([^\t\n]*?))(\t|\r?\n)/g)) {
    rows.at(-1).push(quoted?.replaceAll('""', '"') ?? bare);
    if (end !== "\t") rows.push([]);
  }
  return rows.slice(0, -1);
}

body.addEventListener("input", publish);
body.addEventListener("paste", (event) => {
  const text = event.clipboardData.getData("text/plain"), rows = parse(text);
  const isColumn = rows.length > 1 && event.clipboardData.getData("text/html").includes("<table");
  if (!isColumn && !rows.every((row) => row.length > 1)) return; // a reply may have several lines
  event.preventDefault();
  const at = cells().indexOf(event.target), width = Math.max(...rows.map((row) => row.length));
  const problem = width > WIDTH ? `That has ${width} columns. Copy at most ${WIDTH}, or use “From a file”.` : "";
  element.querySelector("caption").textContent = problem;
  if (rows[0].every((name) => headings.includes(name))) rows.shift();
  if (!problem) fill(rows, Math.floor(at / WIDTH), Math.min(at % WIDTH, WIDTH - width));
});
fill(JSON.parse(localStorage["hf_icv.table"] ?? "[]"), 0, 0);
