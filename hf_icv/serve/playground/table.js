// The table of pairs. Gradio's Dataframe loses the first key typed in a cell, and pastes many rows into one.
const WIDTH = 3, FEWEST_ROWS = 6, KEY = "hf_icv.table";
const body = element.querySelector("tbody");
const heads = [...element.querySelectorAll("th[scope]")], headings = heads.map((head) => head.textContent);
const columnCalled = (name) => heads.findIndex((head) => head.dataset.names.split(",").includes(name.trim().toLowerCase()));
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
  localStorage[KEY] = props.value;
}

function restore() {
  cells().forEach((area) => (area.value = ""));
  fill(JSON.parse(localStorage[KEY] ?? "[]"), 0, 0);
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
  const width = rows[0].length, isSheet = event.clipboardData.getData("text/html").includes("<table");
  // Otherwise it is one reply, which may have several lines, and tabs that indent them.
  const isGrid = width > 1 && rows.every((row) => row.length === width) && rows.some((row) => row[0]);
  if (!isGrid && !(isSheet && rows.flat().length > 1)) return;
  event.preventDefault();
  const at = cells().indexOf(event.target), top = Math.floor(at / WIDTH), named = rows[0].map(columnCalled);
  const hasHeadings = !named.includes(-1) && new Set(named).size === width;
  const problem = width > WIDTH ? `That has ${width} columns. Copy at most ${WIDTH}, or use “File”.` : "";
  element.querySelector("caption").textContent = problem;
  if (hasHeadings) named.forEach((column, from) => fill(rows.slice(1).map((row) => [row[from] ?? ""]), top, column));
  else if (!problem) fill(rows, top, Math.min(at % WIDTH, WIDTH - width));
});
addEventListener("storage", ({ key }) => key === KEY && restore()); // it was changed in another tab
restore();
