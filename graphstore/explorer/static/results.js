// A console's rows: as a table, as a chart, and in the graph where they hold node ids.
import { table } from "./blocks.js";
import { button, html, pairs, select, useMemo } from "./dom.js";
import { GraphPane } from "./graph.js";
import { Plot } from "./plotting.js";
import { change, changed, link, only } from "./route.js";

const choose = (changes) => change({ row: null, open: null, node: null, kernel: null, ...changes });
const isDrawable = (row) => Boolean(row?.model && row.ids.length);

function rowsTable({ columns, rows, is_number, nodes }, hasGraph, chosen) {
  const show = (row) =>
    button("Show", () => choose({ row }), { class: "link", "aria-label": `Show row ${row + 1} in the graph` });
  const value = (text, j) =>
    html("td", { class: `${is_number[j] ? "n" : ""} ${text === null ? "null" : ""}` }, text ?? "NULL");
  const lines = rows.map((row, i) =>
    html(
      "tr",
      { class: chosen && nodes[i] === chosen && "chosen" },
      hasGraph && html("td", {}, isDrawable(nodes[i]) && show(i)),
      row.map(value),
    )
  );
  const headings = columns.map((name, j) => html("th", { scope: "col", class: is_number[j] && "n" }, name));
  return table([hasGraph && html("th", { scope: "col" }, "graph"), headings], lines, { class: "rows" });
}

function drawing({ nodes, is_cut }, models, chosen, state) {
  const model = chosen?.model ?? models.find((name) => name === state.get("of")) ?? models[0];
  const ids = chosen?.ids ?? nodes.filter((row) => row.model === model).flatMap((row) => row.ids);
  const node = state.get("node") ?? chosen?.ids[0];
  const question = changed(only(state, "dim", "open"), { model, node, nodes: [...new Set(ids)].join(" ") });
  const isCut = is_cut && !chosen;
  const open = html(
    "a",
    { class: "button", href: link("model", { cut: isCut ? 1 : null }, question) },
    "Open the model",
  );
  const title = models.length === 1 ? html("h3", {}, model) : html(
    "div",
    { class: "controls" },
    select("Model", pairs(models), model, (of) => choose({ of })),
    html("output", {}, `one of ${models.length} in these rows`),
  );
  const controls = html("div", { class: "controls" }, chosen && button("All rows", () => choose({ of: model })), open);
  return html(
    "section",
    { class: "card drawing" },
    html("div", { class: "bar toolbar" }, title, controls),
    html(GraphPane, { key: model, question, isCut }),
  );
}

// Once the database has changed, an id may be another node's, so the graph goes.
export function Results({ answer, state, isStale }) {
  const { rows, nodes } = answer;
  const models = isStale ? [] : [...new Set(nodes.filter(isDrawable).map(({ model }) => model))];
  const chosen = isDrawable(nodes[state.get("row")]) ? nodes[state.get("row")] : undefined;
  // Not again for each letter that is typed above it.
  const list = useMemo(() => rowsTable(answer, models.length > 0, chosen), [answer, isStale, chosen]);
  const isOwnerless = nodes.some(({ model, ids }) => !model && ids.length);
  return html(
    "div",
    { class: "results" },
    html(
      "section",
      { class: "card" },
      html(Plot, { answer, state }),
      list,
      !rows.length && html("p", { class: "note" }, "No rows."),
      isOwnerless && html("p", { class: "note" }, "To see these nodes in their graph, select one model column too."),
    ),
    models.length && drawing(answer, models, chosen, state),
  );
}
