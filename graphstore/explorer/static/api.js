// Questions to the server, and the parts of a page that wait for their answers.
import { button, html, useLayoutEffect, useState } from "./dom.js";

const STOPPED = "The explorer did not answer. See the terminal where it runs.";

// The database as last seen. Answers from an earlier version are asked for again.
export const database = { version: undefined };

export async function ask(name, question, signal) {
  let answer;
  try {
    answer = await (await fetch(`/api/${name}`, { method: "POST", body: question, signal })).json();
  } catch (error) {
    throw signal?.aborted ? error : new Error(STOPPED);
  }
  if (answer.error) throw new Error(answer.error[0].toUpperCase() + answer.error.slice(1));
  return answer;
}

// Gives the latest `answer` or `error`, and the `question` that led to it. They stay while the next is on its way, and
// while the question is null. A newer question cancels the one before it, and so does `stop`.
// An answer that is not `isLive` is not asked for again when the database changes.
export function useAnswer(name, question, { isLive = true } = {}) {
  const [attempt, setAttempt] = useState(0);
  const [latest, setLatest] = useState({});
  const key = question && `${isLive && database.version} ${attempt} ${question}`;
  const isBusy = Boolean(key) && latest.key !== key;
  useLayoutEffect(() => {
    if (!isBusy) return;
    const controller = new AbortController();
    const settle = (outcome) => controller.signal.aborted || setLatest({ key, question, ...outcome });
    ask(name, question, controller.signal).then((answer) => settle({ answer }), (error) => settle({ error }));
    return () => controller.abort();
  }, [key, isBusy]);
  const stop = () => isBusy && setLatest({ key, isStopped: true });
  return { ...latest, isBusy, stop, retry: () => setAttempt(attempt + 1) };
}

export const failure = (error, retry) =>
  html("div", { class: "failure", role: "alert" }, html("pre", {}, error.message), retry && button("Try again", retry));

// An element that shows a result of useAnswer, through `render`.
export function region(tag, attributes, { answer, error, isBusy, retry }, render) {
  const own = { ...attributes, class: `region ${attributes.class ?? ""}`, "aria-busy": isBusy || undefined };
  return html(tag, own, error ? failure(error, retry) : answer && render(answer));
}
