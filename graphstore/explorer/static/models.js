// The table of models, a page at a time, and their scatter plot.
import { parseFilter, undecidedNote, wordsOf } from "../../report/html/filter.js";
import { region, useAnswer } from "./api.js";
import { card, cell, sortingHeading, sqlLink, table } from "./blocks.js";
import * as dom from "./dom.js";
import { change, changed, current, link, only, typed } from "./route.js";

const { breakable, button, counted, html, labelled, select, warning } = dom;
const KINDS = [["is:partial", "partly unknown"], ["is:assumed", "with assumptions"], ["is:base", "no variants"]];

function toggled(name, value) {
  const values = current().state.getAll(name);
  return values.includes(value) ? values.filter((other) => other !== value) : [...values, value];
}

function chip(label, name, value, count) {
  const toggle = () => change({ [name]: toggled(name, value), page: null });
  const isOn = current().state.getAll(name).includes(value);
  const attributes = { class: "chip", "aria-pressed": isOn, key: `${name} ${value}` };
  return button([label, count && html("small", {}, count.toLocaleString("en"))], toggle, attributes);
}

function filters(state, { tags = [], runs = [], run }) {
  const placeholder = "bert tag:demo weights<10MiB";
  const search = { type: "search", placeholder, "aria-label": "Search models", onPause: typed("q", { page: null }) };
  // A tag that filters is always in view, even once no model has it.
  const counts = new Map([
    ...state.getAll("tag").map((tag) => [tag, 0]),
    ...tags.map(({ tag, models }) => [tag, models]),
  ]);
  const listed = new Set([...tags.map(({ tag }) => tag), ...counts.keys()]);
  const devices = [["none", "no device"], ...dom.pairs(runs)];
  return html(
    "div",
    { class: "controls filters" },
    html(dom.Input, { ...search, value: state.get("q") ?? "" }),
    runs.length && labelled("Times on", select("Times on", devices, state.get("run") ?? run, (run) => change({ run }))),
    [...listed].map((tag) => chip(tag, "tag", tag, counts.get(tag))),
    KINDS.map(([kind, label]) => chip(label, "is", kind)),
  );
}

function row({ model, cells, dims, tags, recipe, assumptions, is_partial, is_under_base }, picked) {
  const onchange = () => change({ pick: toggled("pick", model) }, { replace: true });
  const name = html(
    "span",
    { class: is_under_base && "variant" },
    html("input", { type: "checkbox", checked: picked.includes(model), "aria-label": `Compare ${model}`, onchange }),
    html(
      "span",
      {},
      html("a", { href: link("model", { model }) }, breakable(model)),
      is_partial && html("abbr", { title: "Some costs are unknown. A figure marked ≥ is a lower bound." }, "partial"),
      assumptions.length && html("abbr", { title: assumptions.join("\n") }, "assumed"),
      recipe && html("small", { class: "recipe" }, recipe),
    ),
  );
  return html(
    "tr",
    { key: model },
    html("td", {}, name),
    cells.map((one) => cell(one)),
    html("td", {}, dims),
    html("td", {}, tags.map((tag) => html("span", { class: "tag" }, tag))),
  );
}

function pager({ page, pages, first, rows, found }) {
  const step = (label, to) =>
    pages > 1 && button(label, () => change({ page: to }), { disabled: to < 1 || to > pages });
  const [from, to, all] = [first, first + rows.length - 1, found].map((count) => count.toLocaleString("en"));
  const place = html("output", {}, pages > 1 ? `Rows ${from} to ${to} of ${all}` : counted(found, "row"));
  return html("div", { class: "controls pager" }, step("Previous", page - 1), place, step("Next", page + 1));
}

function list(answer, picked) {
  if (!answer.total) return dom.firstSteps("No models yet", answer.first_steps);
  const clear = () => change({ q: null, tag: null, is: null, page: null });
  if (!answer.found) return dom.notice("No model matches", button("Clear the search", clear));
  const sortable = [["model", "model"], ...answer.columns].map(([sort, label]) => {
    const sortBy = (order) => change({ sort, order: order.replace("ending", ""), page: null });
    return sortingHeading(label, sort !== "model", sort === answer.sort && `${answer.order}ending`, sortBy);
  });
  const headings = [sortable, ["dims", "tags"].map((text) => html("th", { scope: "col" }, text))];
  return [
    table(headings, answer.rows.map((one) => row(one, picked)), { id: "totals" }),
    html("div", { class: "bar" }, pager(answer), sqlLink(answer.sql)),
  ];
}

function picks(picked) {
  const label = picked.length === 2 ? "Diff 2 models" : `Compare ${picked.length} models`;
  return html(
    "div",
    { class: "controls picks" },
    picked.length < 2 && html("output", {}, picked.length ? "Tick one more" : "Tick models to compare them"),
    picked.length && button("Clear", () => change({ pick: null })),
    picked.length > 1 && html("a", { class: "button primary", href: link("compare", { model: picked }) }, label),
  );
}

function scatter(answer, state) {
  const axis = (name) =>
    labelled(name, select(`${name} axis`, answer.axes, answer[name], (total) => change({ [name]: total })));
  const onchange = ({ target }) => change({ front: target.checked ? 1 : null });
  const front = labelled("Pareto front", html("input", { type: "checkbox", checked: state.has("front"), onchange }));
  return card(answer.block, { controls: [axis("y"), axis("x"), !answer.has_metric && front], height: 340 });
}

// The `question` is null until the names that the words may use are known.
function useSearch(state) {
  const words = [
    ...wordsOf(state.get("q") ?? ""),
    ...state.getAll("tag").map((tag) => `tag:${tag}`),
    ...state.getAll("is"),
  ];
  const run = only(state, "run");
  const vocabulary = useAnswer("vocabulary", words.length ? run : null);
  if (!words.length || vocabulary.error) return { question: run, problems: [words.length && vocabulary.error.message] };
  if (!vocabulary.answer) return { question: null, problems: [] };
  const { terms, problems } = parseFilter(words, vocabulary.answer);
  return {
    question: vocabulary.isBusy ? null : changed(run, { term: terms.map((term) => JSON.stringify(term)) }),
    problems,
  };
}

export function ModelsView({ state }) {
  const { question, problems } = useSearch(state);
  const asking = (...names) => question && new URLSearchParams([...question, ...only(state, ...names)]);
  const page = useAnswer("models", asking("sort", "order", "page", "pick"));
  const { total, found, database, undecided, removed } = page.answer ?? {};
  const plot = useAnswer("plot", found ? asking("x", "y", "front") : null);
  const picked = state.getAll("pick");
  dom.useLayoutEffect(() => {
    const kept = picked.filter((model) => !removed?.includes(model));
    // Not within this redraw, since a change of the URL redraws at once.
    if (kept.length < picked.length) queueMicrotask(() => change({ pick: kept }, { replace: true }));
  }, [removed]);
  const count = database &&
    [found < total && `${found.toLocaleString("en")} of `, counted(total, "model"), ` in ${database}`];
  const title = html("div", {}, html("h1", {}, "Models"), html("p", { class: "note" }, count));
  return [
    html("header", { class: "bar" }, title, total && picks(picked)),
    total !== 0 && filters(state, page.answer ?? {}),
    warning([...problems, undecidedNote(undecided)].filter(Boolean).join(" ")) || null,
    html(
      "div",
      { class: "zoo" },
      region("section", { class: "card list" }, page, (answer) => list(answer, picked)),
      found && region("div", { class: "plot" }, plot, (answer) => scatter(answer, state)),
    ),
  ];
}
