// A console's rows as a chart.
import { chartText } from "../../report/html/labels.js";
import { Chart } from "./chart.js";
import { counted, html, labelled, select, useMemo, warning } from "./dom.js";
import { change } from "./route.js";

const KINDS = [["", "none"], ["bar", "bars"], ["line", "line"], ["scatter", "points"]];
const [MAX_NULL_MARKS, MAX_LEGEND] = [60, 24];

function figureOf({ columns, rows, is_number }, kind, x, y) {
  const valueOf = (row, place) => {
    if (!is_number[place]) return chartText(row[place] ?? "NULL");
    return row[place] === null ? null : Number(row[place]);
  };
  // Each model has a line of its own, unless each has only one row.
  const owner = ["model", "model_id"].map((name) => columns.indexOf(name)).find((place) => place >= 0 && place !== x);
  const byModel = Map.groupBy(rows, (row) => row[owner] ?? "");
  const groups = byModel.size < rows.length && columns[x] !== "model" ? byModel : new Map([["", rows]]);
  const look = kind === "bar"
    ? { type: "bar" }
    : { type: "scatter", mode: kind === "line" ? "lines+markers" : "markers" };
  const data = [...groups].map(([model, own]) => ({
    ...look,
    name: chartText(model),
    x: own.map((row) => valueOf(row, x)),
    y: own.map((row) => valueOf(row, y)),
    hovertext: own.map((row) =>
      [...new Set([owner ?? x, x, y])].map((at) => chartText(row[at] ?? "NULL")).join("<br>")
    ),
    hoverinfo: "text",
    marker: { size: kind === "line" ? 3 : 6, color: groups.size === 1 ? "#4c82c3" : undefined },
  }));
  const axis = (place) => ({
    title: { text: chartText(columns[place]) },
    type: is_number[place] ? "linear" : "category",
    exponentformat: "SI",
  });
  // An empty place among bars would read as zero.
  const nulls = rows.filter((row) => row[y] === null).slice(0, MAX_NULL_MARKS).map((row) => valueOf(row, x));
  const marks = {
    type: "scatter",
    mode: "text",
    text: "NULL",
    textposition: "top center",
    textfont: { color: "#c07d00" },
  };
  if (nulls.length) data.push({ ...marks, x: nulls, y: nulls.map(() => 0), hoverinfo: "skip", showlegend: false });
  const showlegend = groups.size > 1 && groups.size <= MAX_LEGEND;
  return { data, layout: { xaxis: axis(x), yaxis: { ...axis(y), rangemode: "tozero" }, showlegend } };
}

// The URL names the axes by their columns, so that they outlast a change of the query.
export function Plot({ answer, state }) {
  const { columns, rows, is_number, is_cut } = answer;
  const places = [...columns.keys()];
  const numbers = places.filter((place) => is_number[place]);
  const nameOf = (place) =>
    columns.indexOf(columns[place]) === place ? columns[place] : `${columns[place]} (${place + 1})`;
  const chosen = (axis, among) => among.find((place) => nameOf(place) === state.get(axis));
  const kind = state.get("chart") ?? "";
  const x = chosen("x", places) ?? 0;
  const y = chosen("y", numbers) ?? numbers.find((place) => place !== x && !/_id$/.test(columns[place])) ?? numbers[0];
  const figure = useMemo(() => kind && numbers.length && figureOf(answer, kind, x, y), [answer, kind, x, y]);
  if (!numbers.length) return null;

  const choice = (label, name, among, value) =>
    labelled(label, select(label, among, value, (next) => change({ [name]: next || null })));
  const axis = (name, among, place) => choice(name, name, among.map((at) => [nameOf(at), nameOf(at)]), nameOf(place));
  const nulls = rows.filter((row) => row[y] === null || (is_number[x] && row[x] === null)).length;
  return html(
    "div",
    {},
    html(
      "div",
      { class: "controls" },
      choice("Chart", "chart", KINDS, kind),
      kind && [axis("x", places, x), axis("y", numbers, y)],
    ),
    figure && [
      is_cut &&
      warning(`This draws only the first ${counted(rows.length, "row")}. Group or filter them to see the whole.`),
      nulls && warning(`Not drawn, since a value is NULL, which is not zero: ${counted(nulls, "row")}.`),
      html(Chart, { figure, height: 260 }),
    ],
  );
}
