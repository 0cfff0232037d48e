// Some models side by side; for two, their diff as well.
import { region, useAnswer } from "./api.js";
import { card } from "./blocks.js";
import { button, counted, html, warning } from "./dom.js";
import { change, link, only } from "./route.js";

export function CompareView({ state }) {
  const result = useAnswer("comparison", only(state, "model"));
  const models = result.answer?.models ?? state.getAll("model");
  const rotate = () => change({ model: [...models.slice(1), models[0]] });
  const controls = html(
    "div",
    { class: "controls" },
    button(models.length === 2 ? "Swap" : "Next baseline", rotate),
    html("a", { class: "button", href: link("models", { pick: models }) }, "Choose others"),
  );
  const title = models.length === 2 ? `${models[0]} → ${models[1]}` : counted(models.length, "model");
  return [
    html("header", { class: "bar" }, html("h1", {}, title), controls),
    region("div", {}, result, ({ notes, blocks }) => [
      notes.map((note) => warning(note)),
      html("div", { class: "grid" }, blocks.map((block) => card(block))),
    ]),
  ];
}
