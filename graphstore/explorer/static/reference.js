// Beside the console: examples, the queries run before, and the tables and macros there are.
import { region, useAnswer } from "./api.js";
import { breakable, button, firstSteps, html, useMemo, useState } from "./dom.js";

const [HISTORY, MAX_REMEMBERED] = ["graphstore.history", 30];
const KINDS = { table: "Tables", view: "Views", macro: "Macros" };

const remembered = () => JSON.parse(localStorage.getItem(HISTORY) ?? "[]");

export function remember(query) {
  const others = remembered().filter((other) => JSON.stringify(other) !== JSON.stringify(query));
  localStorage.setItem(HISTORY, JSON.stringify([query, ...others].slice(0, MAX_REMEMBERED)));
}

// An entry that is found only by some of its columns opens to show those.
function entryOf({ name, purpose, example, columns }, sought, run) {
  const has = (...texts) => texts.some((text) => text?.toLowerCase().includes(sought));
  const found = has(name) ? [] : columns.filter(([column, , meaning]) => has(column, meaning));
  if (!has(name, purpose) && !found.length) return null;
  const described = ([column, type, meaning]) => [
    html("dt", {}, column, " ", html("small", {}, type)),
    html("dd", {}, meaning),
  ];
  const start = button("Run an example", () => run({ text: example }), { class: "link" });
  const count = found.length && html("small", {}, ` ${found.length} of ${columns.length} columns`);
  return html(
    "details",
    { class: "entry", key: name, open: found.length > 0 },
    html("summary", {}, breakable(name), count),
    html("p", { class: "note" }, purpose, " ", start),
    html("dl", {}, (found.length ? found : columns).map(described)),
  );
}

function Schema({ entries, run }) {
  const [sought, setSought] = useState("");
  const oninput = ({ target }) => setSought(target.value.trim().toLowerCase());
  const groups = useMemo(() =>
    Object.entries(KINDS).map(([kind, title]) => {
      const found = entries.filter((entry) => entry.kind === kind).map((entry) => entryOf(entry, sought, run));
      return found.some(Boolean) && [html("h4", {}, title), found];
    }), [entries, sought]);
  return [
    html("input", {
      type: "search",
      placeholder: "Find a table or column",
      "aria-label": "Find in the schema",
      oninput,
    }),
    groups.some(Boolean) ? groups : html("p", { class: "note" }, "Nothing has that in its name or meaning."),
  ];
}

// `run` takes a query: its `text`, and perhaps its `language`, `where`, `model` and `dim`.
export function Reference({ run }) {
  const item = (label, query) => button(label, () => run(query), { class: "link item", title: query.text });
  const past = remembered().map((query) => item(query.text.replace(/\s+/g, " "), query));
  const attributes = { class: "card reference", "aria-label": "Reference" };
  return region("aside", attributes, useAnswer("reference", new URLSearchParams()), (answer) => [
    answer.first_steps.length && firstSteps("No models yet", answer.first_steps),
    html("h3", {}, "Examples"),
    answer.examples.map(({ title, ...query }) => item(title, query)),
    html("h3", {}, "History"),
    html(
      "div",
      { class: "history" },
      past.length ? past : html("p", { class: "note" }, "Queries that you run are listed here."),
    ),
    html("h3", {}, "Schema"),
    html(Schema, { entries: answer.entries, run }),
  ]);
}
