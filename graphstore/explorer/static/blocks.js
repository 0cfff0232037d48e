// A block of the report as a card of the explorer: its chart or table, and a link to its SQL.
import { nextOrder, sortedRows } from "../../report/html/sorting.js";
import { Chart } from "./chart.js";
import { breakable, button, html, pairs, select, useState, warning } from "./dom.js";
import { change, current, link } from "./route.js";

export function cell({ text, is_number, value, link: model, remark }, ...instead) {
  const content = model ? html("a", { href: link("model", { model }) }, breakable(text)) : text;
  const attributes = { class: is_number && `n${text === "unknown" ? " unknown" : ""}`, title: value };
  return html("td", attributes, instead.length ? instead : content, remark && html("small", {}, " ", remark));
}

export function table(headings, rows, attributes = {}, footer = []) {
  const parts = [html("thead", {}, html("tr", {}, headings)), html("tbody", {}, rows), html("tfoot", {}, footer)];
  return html("div", { class: "scroll" }, html("table", attributes, parts));
}

// `order` is ascending or descending if the table is sorted by this column.
export const sortingHeading = (label, isNumber, order, onclick) =>
  html(
    "th",
    { scope: "col", class: isNumber && "n", "aria-sort": order || undefined },
    html("button", { type: "button", onclick: () => onclick(nextOrder(order, isNumber)) }, label),
  );

function BlockTable({ headings, rows, footer, node_ids, onNode }) {
  const [sort, setSort] = useState();
  const sample = rows[0] ?? footer[0];
  const isTotals = Boolean(sample[0].link);
  const titles = headings.map((text, column) => {
    const order = sort?.column === column && sort.order;
    return sortingHeading(
      isTotals ? text : breakable(text),
      sample[column].is_number,
      order,
      (order) => setSort({ column, order }),
    );
  });

  function line([first, ...others], nodeId) {
    let name = breakable(first.text ?? "");
    if (first.link) name = html("span", {}, html("a", { href: link("model", { model: first.link }) }, name));
    if (onNode && nodeId != null) name = button(name, () => onNode(nodeId), { class: "link" });
    const wrapped = (other) => isTotals || other.is_number ? cell(other) : cell(other, breakable(other.text ?? ""));
    return html("tr", {}, cell(first, name), others.map(wrapped));
  }

  const places = sort ? sortedRows([...rows.keys()], (place) => rows[place][sort.column], sort.order) : rows.keys();
  const lines = [...places].map((place) => line(rows[place], node_ids[place]));
  return table(titles, lines, { id: isTotals ? "totals" : undefined }, footer.map((row) => line(row)));
}

// `context` holds the model and dims at which the SQL gives these numbers, if they are not the stored ones.
export const sqlLink = (text, context) =>
  html("a", { class: "sql", href: link("console", { text }, context), title: "Open in the console" }, "SQL");

function Card({ block, controls, onNode, onLayout, height, isSketch, context }) {
  const [more, setMore] = useState("");
  const keys = Object.keys(block.figures);
  const chosen = keys.find((key) => key === current().state.get(block.title)) ?? keys[0];
  const figure = block.figures[chosen];
  const choice = keys.length > 1 && select(block.title, pairs(keys), chosen, (key) => change({ [block.title]: key }));
  const sql = figure?.sql ?? block.sql;
  const onPoint = ({ models, nodes, layouts }, place) => {
    if (models) location.hash = link("model", { model: models[place] });
    if (nodes) onNode?.(nodes[place]);
    if (layouts) onLayout(layouts[place]);
  };
  const hasRows = block.table?.rows.length || block.table?.footer.length;
  return html(
    "section",
    { class: `card${block.is_wide ? " wide" : ""}`, "aria-label": block.title },
    html(
      "div",
      { class: "bar" },
      html("h3", {}, breakable(block.title)),
      html("div", { class: "controls" }, controls, choice, sql && sqlLink(sql, context)),
    ),
    warning(block.warning),
    html("p", { class: "note" }, block.note, figure && more),
    figure && html(Chart, { figure, height, isSketch, onPoint, onNote: setMore }),
    hasRows && html(BlockTable, { ...block.table, key: String(block.table.headings), onNode }),
  );
}

export const card = (block, options = {}) => html(Card, { block, ...options });
