"use strict";

const sites = document.querySelector("#sites tbody");
const headings = [...document.querySelectorAll("#sites th")];

function sortBy(heading) {
  const column = heading.cellIndex;
  const numeric = heading.classList.contains("number");
  const current = heading.getAttribute("aria-sort");
  const descending = current ? current === "ascending" : numeric;
  const compare = numeric
    ? (a, b) => a.dataset.value - b.dataset.value
    : (a, b) => a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  const rows = [...sites.rows];
  rows.sort((a, b) => (descending ? -1 : 1) * compare(a.cells[column], b.cells[column]));
  rows.forEach((row) => sites.append(row));
  headings.forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

function filterBy(text) {
  for (const row of sites.rows) {
    row.hidden = !row.textContent.toLowerCase().includes(text.toLowerCase());
  }
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}

headings.forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
document.querySelector("#sites input").addEventListener("input", (e) => filterBy(e.target.value));
document.querySelectorAll("a").forEach((a) => a.addEventListener("click", () => reveal(a.hash)));
reveal(location.hash);
