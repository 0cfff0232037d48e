// Shows the view that the URL names, and shows it again when the database changes.
import { ask, database } from "./api.js";
import { CompareView } from "./compare.js";
import { ConsoleView } from "./console.js";
import { DeployView } from "./deploy.js";
import { html, notice } from "./dom.js";
import { ModelView } from "./model.js";
import { ModelsView } from "./models.js";
import { current } from "./route.js";

const POLL_MILLISECONDS = 2000;
const VIEWS = new Map(Object.entries({
  models: ModelsView,
  model: ModelView,
  compare: CompareView,
  deploy: DeployView,
  console: ConsoleView,
}));

const main = document.querySelector("main");
let shownKey;

const MissingView = () => notice("There is no such page", html("a", { href: "#/models" }, "See the models"));

function show() {
  const { view, state } = current();
  const title = view === "model" ? state.get("model") : view;
  const key = `${view} ${title}`;
  if (key !== shownKey) {
    main.className = VIEWS.has(view) ? `${view}-view` : "";
    if (shownKey) main.focus({ preventScroll: true });
    shownKey = key;
    document.title = `${title} · graphstore`;
    scrollTo(0, 0);
  }
  // A tab leads back to where its view was left.
  for (const tab of document.querySelectorAll("nav [data-view]")) {
    tab.ariaCurrent = tab.dataset.view === view ? "page" : null;
    if (tab.ariaCurrent) Object.assign(tab, { hidden: false, href: location.hash || "#/models" });
  }
  globalThis.preact.render(html(VIEWS.get(view) ?? MissingView, { key, state }), main);
}

async function watch() {
  if (!document.hidden || !shownKey) {
    const answer = await ask("version").catch(() => null);
    document.getElementById("offline").hidden = Boolean(answer);
    if (answer && answer.version !== database.version) {
      database.version = answer.version;
      show();
    }
  }
  setTimeout(watch, POLL_MILLISECONDS);
}

addEventListener("hashchange", show);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  main.querySelector("input[type=search], textarea")?.focus();
});
watch();
