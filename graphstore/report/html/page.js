// The report's sorting, filter and charts.
import { drawFigure, PAPER_PIXELS, whenResized } from "./charts.js";
import { isFound, parseFilter, undecidedNote, wordsOf } from "./filter.js";
import { nextOrder, sortedRows } from "./sorting.js";

for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const body = header.closest("table").tBodies[0];
    const order = nextOrder(header.getAttribute("aria-sort"), header.classList.contains("n"));
    for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", order);
    const cellOf = (row) => {
      const { classList, textContent, title } = row.cells[header.cellIndex];
      return { is_number: classList.contains("n"), text: textContent, value: title };
    };
    body.replaceChildren(...sortedRows([...body.rows], cellOf, order));
  });
}

const { models, vocabulary } = JSON.parse(document.getElementById("searched").textContent);
const rows = [...document.getElementById("totals").tBodies[0].rows];
const cards = [...document.querySelectorAll(".card:has(.chart)")];
let kept = new Set(models.map(({ model }) => model));
let fixedWidth;

function draw(card) {
  if (card.closest("[hidden]")) return;
  const figures = JSON.parse(card.querySelector("script").textContent);
  const figure = figures[card.querySelector("select")?.selectedIndex ?? 0];
  const isFiltered = kept.size < models.length && card.closest("#across");
  const note = drawFigure(card.querySelector(".chart"), figure, {
    isKept: (model) => !isFiltered || kept.has(model),
    fixedWidth,
  });
  card.querySelector("p.note span").textContent = note +
    (isFiltered ? " The filter applies here, not to the SQL." : "");
  if (figure.sql) card.querySelector("pre").textContent = figure.sql;
}

// One at a time, so that the table answers while the charts below are still being drawn.
async function drawAll(some) {
  delete document.body.dataset.drawn;
  for (const card of some) {
    draw(card);
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.dataset.drawn = "true";
}

let redrawing;
document.querySelector(".filters").addEventListener("input", () => {
  const words = wordsOf(document.getElementById("filter").value);
  if (document.getElementById("partial").checked) words.push("is:partial");
  const { terms, problems } = parseFilter(words, vocabulary);
  const verdicts = Map.groupBy(models, (model) => isFound(model, terms, vocabulary));
  kept = new Set(verdicts.get(true)?.map(({ model }) => model));
  const notes = [...problems, !kept.size && "No model matches.", undecidedNote(verdicts.get(null)?.length)].filter(
    Boolean,
  );
  Object.assign(document.getElementById("problems"), { textContent: notes.join(" "), hidden: !notes.length });
  document.getElementById("across").hidden = !kept.size;
  rows.forEach((row, place) => row.hidden = !kept.has(models[place].model));
  document.getElementById("shown").value = words.length ? `${kept.size} of ${rows.length}` : "";
  delete document.body.dataset.drawn;
  clearTimeout(redrawing);
  redrawing = setTimeout(() => drawAll(cards.filter((card) => card.closest("#across"))), 200);
});

for (const [event, width] of [["beforeprint", PAPER_PIXELS], ["afterprint", undefined]]) {
  addEventListener(event, () => {
    fixedWidth = width;
    cards.forEach(draw);
  });
}
for (const card of cards) {
  card.querySelector("select")?.addEventListener("change", () => draw(card));
  whenResized(card, () => draw(card));
}
drawAll(cards);
