// The order of a table's rows by one column.
import { exactNumber } from "./filter.js";

const collator = new Intl.Collator(undefined, { numeric: true });

// `value` is the exact figure. A lower bound sorts by its figure.
function sortKey({ is_number, text = "", value = "" }) {
  if (!is_number) return text;
  const figure = value.replace(/at least |,/g, "");
  return figure === "" ? null : exactNumber(figure);
}

// What is unknown comes last either way.
export function sortedRows(rows, cellOf, order) {
  const keyed = rows.map((row) => [sortKey(cellOf(row)), row]);
  const known = keyed.filter(([key]) => key !== null);
  const compare = (a, b) => typeof a === "string" ? collator.compare(a, b) : Math.sign(Number(a > b) - Number(a < b));
  known.sort(([a], [b]) => order === "descending" ? compare(b, a) : compare(a, b));
  return [...known, ...keyed.filter(([key]) => key === null)].map(([, row]) => row);
}

// After a click on a heading. Numbers begin with the largest.
export function nextOrder(before, isNumber) {
  if (before) return before === "ascending" ? "descending" : "ascending";
  return isNumber ? "descending" : "ascending";
}
