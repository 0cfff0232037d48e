// The console for SQL and patterns.
import { database, failure, useAnswer } from "./api.js";
import { sqlLink } from "./blocks.js";
import {
  button,
  counted,
  html,
  labelled,
  notice,
  select,
  useLayoutEffect,
  useListener,
  useMemo,
  useState,
  warning,
} from "./dom.js";
import { Reference, remember } from "./reference.js";
import { Results } from "./results.js";
import { change, changed, only } from "./route.js";

const QUERY = ["language", "text", "where", "model", "dim"];
// The chart's kind and axes are not among these, so they last from one run to the next.
const FRESH = Object.fromEntries([...QUERY, "row", "of", "open", "node", "kernel"].map((name) => [name, null]));
const HINTS = { sql: "SELECT model, params, flops FROM model_summary", pattern: "(c:Conv)->(a:Relu|Clip)" };
const DRAFT = "graphstore.draft";

function save(text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "result.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// What is in the editor: the query that ran, with what has been typed since. It outlasts a reload.
function useDraft(query) {
  const [edits, setEdits] = useState(() => JSON.parse(sessionStorage.getItem(DRAFT) ?? "{}"));
  const ran = { language: "sql", text: "", where: "", model: "", ...Object.fromEntries(query), of: String(query) };
  const draft = edits.of === ran.of ? edits : ran;
  const store = (next) => {
    sessionStorage.setItem(DRAFT, JSON.stringify(next));
    setEdits(next);
  };
  return { draft, edit: (changes) => store({ ...draft, ...changes }), discard: () => store({}) };
}

function narrowing(draft, edit) {
  const field = (label, name, placeholder) =>
    labelled(
      label,
      html("input", { placeholder, value: draft[name], oninput: (e) => edit({ [name]: e.target.value }) }),
    );
  return html(
    "div",
    { class: "controls" },
    field("in", "model", "every model"),
    field("where", "where", "c.flops > 1e6"),
  );
}

function sizesWarning(state) {
  const stored = button("Use the stored models", () => change({ model: null, dim: null }), { class: "link" });
  return warning(`This runs on ${state.get("model")} alone, at ${state.getAll("dim").join(" ")}. `, stored);
}

function status({ rows, is_cut, seconds }) {
  const count = counted(rows.length, "row");
  return html("output", {}, is_cut ? `The first ${count}; there are more` : count, ` · ${seconds.toFixed(2)} s`);
}

function useDownload(query, version) {
  const [isWanted, setWanted] = useState(false);
  const csv = useAnswer("csv", isWanted ? changed(query, { version }) : null, { isLive: false });
  useLayoutEffect(() => {
    if (isWanted && csv.answer) save(csv.answer.text);
    setWanted(false);
  }, [csv.key]);
  useLayoutEffect(() => setWanted(false), [String(query)]);
  const start = () => {
    csv.retry();
    setWanted(true);
  };
  const isOfThese = String(csv.question) === String(changed(query, { version }));
  return { ...csv, error: isOfThese && csv.error, start };
}

export function ConsoleView({ state }) {
  const query = only(state, ...QUERY);
  const { draft, edit, discard } = useDraft(query);
  const result = useAnswer("rows", query.get("text") ? query : null, { isLive: false });
  const { answer, error, isStopped } = query.get("text") && !result.isBusy ? result : {};
  const download = useDownload(query, answer?.version);
  // The rows may be newer than the last look at the database.
  const seen = useMemo(() => database.version, [answer]);
  const isStale = answer && ![answer.version, seen].includes(database.version);
  useLayoutEffect(() => {
    if (query.get("text")) remember({ ...Object.fromEntries(query), dim: query.getAll("dim") });
  }, [String(query)]);

  function run(next) {
    discard();
    result.retry();
    change({ ...FRESH, ...next });
  }

  function runDraft() {
    const scope = state.has("dim") ? { model: state.get("model"), dim: state.getAll("dim") } : {};
    const pattern = { language: "pattern", model: draft.model || null, where: draft.where || null };
    if (draft.text.trim()) run({ text: draft.text, ...draft.language === "pattern" && pattern, ...scope });
  }

  const cancel = () => [result, download].forEach(({ stop }) => stop());
  useListener(document, "keydown", (event) => event.key === "Escape" && cancel());
  const onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey || event.target.matches("input"))) runDraft();
  };
  const editor = html("textarea", {
    rows: Math.max(4, Math.min(12, draft.text.split("\n").length + 1)),
    spellcheck: false,
    autocapitalize: "off",
    "aria-label": "Query",
    placeholder: HINTS[draft.language],
    value: draft.text,
    oninput: ({ target }) => edit({ text: target.value }),
  });
  const controls = html(
    "div",
    { class: "controls" },
    button("Run", runDraft, { class: "button primary", title: "Ctrl+Enter" }),
    (result.isBusy || download.isBusy) && button("Cancel", cancel, { title: "Esc" }),
    select("Language", [["sql", "SQL"], ["pattern", "Pattern"]], draft.language, (language) => edit({ language })),
    draft.language === "pattern" && narrowing(draft, edit),
    answer && status(answer),
  );
  const actions = answer && html(
    "div",
    { class: "controls" },
    query.get("language") === "pattern" && sqlLink(answer.sql, query.has("dim") ? only(query, "model", "dim") : ""),
    button("Download CSV", download.start, { disabled: isStale }),
  );
  const bar = html("div", { class: "bar" }, controls, actions);
  const desk = html(
    "div",
    { class: "desk" },
    html("section", { class: "card", onkeydown }, state.has("dim") && sizesWarning(state), editor, bar),
    (error || download.error) && failure(error || download.error),
    isStopped && warning("Cancelled."),
    isStale &&
      warning("The database has changed since this ran. ", button("Run it again", result.retry, { class: "link" })),
    html(
      "div",
      { class: `region${isStale ? " stale" : ""}`, "aria-busy": result.isBusy || undefined },
      answer && html(Results, { answer, state, isStale }),
      !query.get("text") &&
        notice("Ask about any model", html("p", {}, "Write a query and press Ctrl+Enter, or try an example.")),
    ),
  );
  return [desk, html(Reference, { run })];
}
