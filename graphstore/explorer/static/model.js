// One model: its totals and sizes, its graph, and the panels that are linked to it.
import { region, useAnswer } from "./api.js";
import { card } from "./blocks.js";
import * as dom from "./dom.js";
import { GraphPane } from "./graph.js";
import { change, changed, current, link, only, typed } from "./route.js";

const { breakable, button, html, labelled, select } = dom;
const CHART_PIXELS = 190;
const MAX_VARIANTS = 8;
// As in app.css.
const NARROW = "(max-width: 860px)";
// What else each colouring depends on.
const COLOR_SOURCES = { roofline: ["device"], predicted: ["run"] };

function dimField([name, size]) {
  const onchange = ({ target }) => {
    const others = current().state.getAll("dim").filter((dim) => dim.slice(0, dim.lastIndexOf("=")) !== name);
    if (target.reportValidity()) change({ dim: target.value ? [...others, `${name}=${target.value}`] : others });
  };
  const digits = { inputmode: "numeric", pattern: "[0-9]{1,19}", title: "A whole number", placeholder: "open" };
  const field = labelled(
    name,
    html(dom.Input, { class: "size", value: size, "aria-label": name, ...digits, onchange }),
  );
  return html("span", { key: name }, field);
}

const resetButton = () => button("Reset", () => change({ dim: null }));

function header({ model, base_model, recipe, tags, variants, facts, dims }, isResized) {
  const to = (other) => html("a", { href: link("model", { model: other }) }, other);
  const diff = html("a", { href: link("compare", { model: [base_model, model] }) }, "diff");
  const fact = ([label, { text, value }]) => html("div", {}, html("dt", {}, label), html("dd", { title: value }, text));
  const more = variants.length > MAX_VARIANTS &&
    html("a", { href: link("models", { q: `${model}@` }) }, ` and ${variants.length - MAX_VARIANTS} more`);
  const named = variants.slice(0, MAX_VARIANTS).map((other) => [" ", to(other)]);
  return [
    html(
      "div",
      { class: "controls name" },
      html("h1", {}, breakable(model)),
      tags.map((tag) => html("span", { class: "tag" }, tag)),
      recipe && html("span", { class: "note" }, base_model ? [to(base_model), ` with ${recipe} · `, diff] : recipe),
      variants.length && html("span", { class: "note" }, "variants:", named, more),
    ),
    html(
      "div",
      { class: "bar" },
      html("dl", {}, Object.entries(facts).map(fact)),
      html(
        "div",
        { class: "controls" },
        isResized && [html("output", {}, "Not stored"), resetButton()],
        Object.entries(dims).map(dimField),
      ),
    ),
  ];
}

// A choice among `names`, the first by default.
const choice = (label, name, names, state) =>
  select(label, dom.pairs(names), state.get(name) ?? names[0], (value) => change({ [name]: value }));

function toolbar(state, about) {
  const unmarked = { mark: null, nodes: null, cut: null };
  const markButton = (label, mark) => {
    const isOn = state.get("mark") === mark;
    return button(label, () => change({ ...unmarked, mark: isOn ? null : mark, find: null }), { "aria-pressed": isOn });
  };
  // With no copy named, each repeat turns to the first that the search finds.
  const onPause = typed("find", { ...unmarked, node: null, open: state.get("open")?.replace(/:\d+/g, "") });
  const search = { type: "search", placeholder: "Find a node, module or op", "aria-label": "Find", onPause };
  const color = state.get("color") ?? about?.color;
  return html(
    "div",
    { class: "controls toolbar" },
    html(dom.Input, { ...search, value: state.get("find") ?? "" }),
    about && [
      labelled("Colour by", select("Colour by", Object.entries(about.colors), color, (color) => change({ color }))),
      color === "roofline" && labelled("on", choice("Time on", "device", about.devices, state)),
      color === "predicted" && labelled("on", choice("Time on", "run", about.runs, state)),
    ],
    markButton("Critical path", "critical"),
    state.has("node") && [markButton("Ancestors", "ancestors"), markButton("Descendants", "descendants")],
    state.has("nodes") && button("Clear highlight", () => change(unmarked)),
  );
}

function cards(blocks, state, controls) {
  const context = state.has("dim") ? only(state, "model", "dim") : "";
  const options = { context, height: CHART_PIXELS, isSketch: true, onNode: (node) => change({ node, kernel: null }) };
  return blocks.map((block, i) => card(block, { ...options, controls: !i && controls }));
}

// `names` are the parts of the state that it depends on. `controls` go in the title of its first card.
function Panel({ name, state, names, controls, inserted }) {
  const result = useAnswer("panel", changed(only(state, "model", "dim", ...names), { panel: name }));
  return region("div", { class: `panel ${name}` }, result, ({ blocks }) => {
    const [first, ...others] = cards(blocks, result.question, controls);
    return [first, inserted, others];
  });
}

function unselect() {
  change({ node: null, kernel: null, mark: current().state.get("mark") === "critical" ? "critical" : null });
}

function panels(state, about) {
  const panel = (name, names, controls, inserted) => html(Panel, { name, state, names, controls, inserted });
  const chosen = state.has("node") ? "node" : state.has("kernel") && "kernel";
  const hasCalibration = state.get("color") === "predicted" || about.has_own_run;
  const calibration = () => panel("calibration", ["run"], choice("Calibration", "run", about.runs, state));
  return [
    chosen && panel("chosen", [chosen], button("Close", unselect), panel("time", [chosen, "device", "run"])),
    state.get("find") && panel("found", ["find"]),
    cards(about.notes, state),
    panel("costliest", ["color", ...COLOR_SOURCES[state.get("color")] ?? []]),
    hasCalibration && calibration(),
    panel("roofline", ["device"], choice("Device", "device", about.devices, state)),
    panel("memory", []),
  ];
}

export function ModelView({ state }) {
  const overview = useAnswer("overview", only(state, "model", "dim"));
  // The panels wait, so that the graph has the machine to itself.
  const [isDrawn, setDrawn] = dom.useState(false);
  const [side, pane] = [dom.useRef(), dom.useRef()];
  const chosen = String(only(state, "node", "kernel"));
  dom.useLayoutEffect(() => {
    side.current?.scrollTo(0, 0);
    if (chosen && matchMedia(NARROW).matches) pane.current?.scrollIntoView();
  }, [chosen, isDrawn]);
  dom.useListener(document, "keydown", (event) => event.key === "Escape" && chosen && unselect());

  const sources = COLOR_SOURCES[state.get("color")] ?? [];
  const question = only(state, "model", "dim", "open", "node", "color", "mark", "find", "nodes", ...sources);
  const graph = html(GraphPane, { question, isCut: state.has("cut"), onSettled: () => setDrawn(true) });
  const about = overview.answer;
  return [
    region("header", {}, overview, () => header(about, overview.question.has("dim"))),
    overview.error ? html("div", {}, state.has("dim") && resetButton()) : html(
      "div",
      { class: `workspace${chosen ? " choosing" : ""}` },
      html("section", { class: "card", ref: pane }, toolbar(state, about), graph),
      html("aside", { "aria-label": "Details", ref: side }, about && isDrawn && panels(state, about)),
    ),
  ];
}
