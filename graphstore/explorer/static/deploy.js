// Which cards, precision and layout serve a model to some users in time. Nothing is stored.
import { failure, region, useAnswer } from "./api.js";
import { card } from "./blocks.js";
import { button, commandLine, counted, firstSteps, html, labelled, useListener, useState, warning } from "./dom.js";
import { change } from "./route.js";

const MAX_LISTED = 10;
const WHOLE = { inputmode: "numeric", pattern: "[0-9]{1,9}", title: "A whole number" };
const DECIMAL = { inputmode: "decimal", pattern: "[0-9]*[.]?[0-9]+", title: "A number" };

function fields({ models, devices, runtimes }, values) {
  const input = (name, attributes) => html("input", { name, defaultValue: values.get(name) ?? "", ...attributes });
  const number = (label, name, placeholder, kind) =>
    labelled(label, input(name, { class: "number", placeholder, ...kind }));
  const choice = (label, name, among) => {
    const options = among.map((value) => html("option", { value, selected: value === values.get(name) }, value));
    return labelled(label, html("select", { name, "aria-label": label }, options));
  };
  const ticked = values.getAll("device");
  const tick = (value) =>
    html(
      "label",
      {},
      html("input", { type: "checkbox", name: "device", value, checked: ticked.includes(value) }),
      value,
    );
  const price = (device) => html("span", { key: device }, number(device, `price:${device}`, "none", DECIMAL));
  const group = (legend, ...more) =>
    html("fieldset", {}, html("legend", {}, legend), html("div", { class: "controls" }, more));
  return [
    group(
      "Model",
      choice("Model", "model", models),
      choice("Runtime", "runtime", runtimes),
      labelled("Weights", input("weights", { placeholder: "as stored, fp8, nvfp4" })),
      labelled("KV cache", input("kv", { placeholder: "as stored, or fp8" })),
    ),
    group("Cards", devices.map(tick), number("At most", "max_cards", "64", WHOLE)),
    ticked.length && group("Price of one card", ticked.map(price)),
    group(
      "Load",
      number("Users at once", "users", "1", WHOLE),
      number("Prompt tokens", "prompt", "1024", WHOLE),
      number("Generated tokens", "generate", "256", WHOLE),
    ),
    group(
      "Targets",
      number("First token, ms", "first_token_ms", "any", DECIMAL),
      number("Next token, ms", "next_token_ms", "any", DECIMAL),
    ),
  ];
}

function layoutCard({ title, detail, shortfall, facts, parts, memory, note, command }, place) {
  const fact = ([label, text]) => html("div", {}, html("dt", {}, label), html("dd", {}, text));
  const segment = ({ share }, i) => html("i", { class: `part${i}`, style: { width: `${100 * share}%` } });
  const key = ({ label, text }, i) => html("span", {}, html("i", { class: `part${i}` }), `${label} ${text}`);
  return html(
    "section",
    { class: "card layout", key: place, id: `layout-${place}` },
    html("h3", {}, html("span", { class: "tag" }, `#${place}`), title),
    html("p", { class: "note" }, detail),
    warning(shortfall && `Falls short in ${shortfall}`),
    html("dl", {}, Object.entries(facts).map(fact)),
    html("div", { class: "capacity", role: "img", "aria-label": memory }, parts.map(segment)),
    html("p", { class: "note parts" }, html("span", {}, `${memory}:`), parts.map(key)),
    note && html("p", { class: "note" }, note),
    commandLine(command),
  );
}

function Layouts({ layouts, chart, command }) {
  const met = layouts.filter((layout) => layout.meets_targets).length;
  const [count, setCount] = useState(Math.min(met || layouts.length, MAX_LISTED));
  const onLayout = (place) => {
    setCount(Math.max(count, place));
    requestAnimationFrame(() => document.getElementById(`layout-${place}`).scrollIntoView());
  };
  const caveat = "Times are predictions, not measurements. Four real times in five lie in the brackets.";
  return [
    met
      ? html("h2", {}, `${met} of ${counted(layouts.length, "layout")} meet${met === 1 ? "s" : ""} the targets`)
      : warning("No layout meets the targets. The nearest come first."),
    html("p", { class: "note" }, caveat, " A layout's command stores it as a variant. This one lists them:"),
    commandLine(command),
    card(chart, { height: 300, onLayout }),
    layouts.slice(0, count).map((layout, i) => layoutCard(layout, i + 1)),
    count < layouts.length && button(`Show the other ${layouts.length - count}`, () => setCount(layouts.length)),
  ];
}

function Search({ choices, state }) {
  const result = useAnswer("layouts", state.has("model") ? state : null);
  const [edited, setEdited] = useState();
  const valuesOf = (form) => new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  const isEdited = edited?.from === String(state);
  const onsubmit = (event) => {
    event.preventDefault();
    const values = valuesOf(event.target);
    setEdited(undefined);
    result.retry();
    change(Object.fromEntries([...state.keys(), ...values.keys()].map((name) => [name, values.getAll(name)])));
  };
  const oninput = ({ currentTarget }) => setEdited({ from: String(state), values: valuesOf(currentTarget) });
  useListener(document, "keydown", (event) => event.key === "Escape" && result.stop());
  const { answer, error, isStopped } = state.has("model") && !result.isBusy ? result : {};
  const actions = html(
    "div",
    { class: "controls" },
    html("button", { class: "button primary" }, "Find layouts"),
    result.isBusy && [button("Stop", result.stop), html("output", {}, "Searching. This takes some seconds.")],
  );
  return html(
    "div",
    { class: "deploy" },
    html(
      "form",
      { class: "card", key: String(state), onsubmit, oninput },
      fields(choices, isEdited ? edited.values : state),
      actions,
    ),
    html(
      "div",
      { class: `region layouts${isEdited ? " stale" : ""}`, "aria-busy": result.isBusy || undefined },
      error && failure(error),
      isStopped && warning("Stopped."),
      answer && [isEdited && warning("These are for the earlier choices. Press Find layouts."), html(Layouts, answer)],
    ),
  );
}

export function DeployView({ state }) {
  return [
    html("h1", {}, "Deploy"),
    html(
      "p",
      { class: "note" },
      "The cards, precision and layout that serve a language model in time. Nothing is stored.",
    ),
    region(
      "div",
      {},
      useAnswer("deployable", new URLSearchParams()),
      (choices) =>
        choices.models.length
          ? html(Search, { choices, state })
          : firstSteps("No language model to serve yet", choices.first_steps),
    ),
  ];
}
