// The language in which the report and the explorer filter models. filtering.py gives the vocabulary.
// A term has a `kind` and a `name`. One that compares a total, a metric or a size has a `relation` and an `amount`.

const RELATIONS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
  "=": (a, b) => a <= b && a >= b,
  "!=": (a, b) => a < b || a > b,
};
const PREFIXES = "kmgtpe";

// Counts can be past 2^53.
export const exactNumber = (text) => /^\d+$/.test(text) ? BigInt(text) : Number(text);

// The spaces in `weights < 10 MiB` part no words.
export const wordsOf = (text) =>
  text.replace(/\s*([<>!=]=|[<>=])\s*/g, "$1").replace(/([<>=][\d.]+)\s+([kMGTPE]?i?B|[kMGTPE])(?=\s|$)/gi, "$1$2")
    .split(/\s+/).filter(Boolean);

// As text, or nothing if the field takes no such amount. For a count, B is a billion.
function amountOf(text, { is_bytes }) {
  const [, digits, unit] = text.toLowerCase().match(/^(-?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:e-?\d\d?)?)(\D*)$/) ?? [];
  if (!unit) return digits;
  const units = is_bytes ? /^([kmgtpe]?)(?:b?|(?<=.)(ib))$/ : /^([kmgtpe])$/;
  const [, prefix, binary] = (!is_bytes && unit === "b" ? "g" : unit).match(units) ?? [];
  if (prefix === undefined) return;
  const power = prefix ? PREFIXES.indexOf(prefix) + 1 : 0;
  const amount = binary ? digits * 1024 ** power : Number(`${digits}e${3 * power}`);
  return Number.isFinite(amount) ? String(amount) : undefined;
}

const named = (name, among, namesOf) =>
  among.find((one) => namesOf(one).includes(name)) ??
    among.find((one) => namesOf(one).some((other) => other?.toLowerCase() === name.toLowerCase()));

function comparison(word, [, name, relation, text], { fields }) {
  const field = named(name, fields, (one) => [one.name, one.alias]);
  if (!field) {
    const ways = fields.filter((one) => one.name.startsWith(`${name} (`)).length;
    const why = ways ? `was measured in ${ways} ways; choose one with --device` : "is no total, metric or size here";
    return { term: { kind: "text", name: word }, problem: `“${name}” ${why}, so “${word}” is sought as a name.` };
  }
  const amount = amountOf(text, field);
  const example = field.is_bytes ? "10MiB" : field.kind === "total" ? "5M" : "20";
  if (!amount) return { problem: `“${word}” is ignored: ${name} takes an amount such as ${example}.` };
  return { term: { kind: field.kind, name: field.name, relation: relation.replace("==", "="), amount } };
}

function understood(word, vocabulary) {
  const [, prefix, name] = word.match(/^(tag|is):(.*)/is) ?? [];
  if (prefix?.toLowerCase() === "tag") {
    const tag = named(name, vocabulary.tags, (one) => [one]);
    return { term: { kind: "tag", name: tag ?? name }, problem: !tag && `No model has the tag “${name}”.` };
  }
  if (prefix) {
    const kind = named(name, vocabulary.kinds, (one) => [one]);
    if (kind) return { term: { kind: "is", name: kind } };
    return { problem: `“${word}” is ignored: is: takes ${vocabulary.kinds.join(", ")}.` };
  }
  const parts = word.match(/^([^<>=!]+)([<>!=]=|[<>=])(.*)/s);
  return parts ? comparison(word, parts, vocabulary) : { term: { kind: "text", name: word } };
}

// `problems` has a sentence for each word that is not understood.
export function parseFilter(words, vocabulary) {
  const results = words.map((word) => understood(word, vocabulary));
  const all = (key) => results.map((result) => result[key]).filter(Boolean);
  return { terms: all("term"), problems: all("problem") };
}

function holds({ kind, name, relation, amount }, { model, tags, kinds, values }, fields) {
  if (kind === "text") return [model, ...tags].join(" ").toLowerCase().includes(name.toLowerCase());
  if (!relation) return (kind === "tag" ? tags : kinds).includes(name);
  const placeOf = (wanted) => fields.findIndex((field) => field.kind === kind && field.name === wanted);
  const test = (value) => RELATIONS[relation](exactNumber(value), exactNumber(amount));
  const place = placeOf(name);
  if (values[place] !== null) return test(values[place]);
  const bound = relation.startsWith(">") && fields[place].bound;
  return (bound && test(values[placeOf(bound)])) || null;
}

// Null where an unknown value leaves it open. The explorer's listing.py says the same in SQL.
export function isFound(model, terms, { fields }) {
  const verdicts = terms.map((term) => holds(term, model, fields));
  if (verdicts.includes(false)) return false;
  return verdicts.includes(null) ? null : true;
}

export const undecidedNote = (count) =>
  count && `Left out, since a value that the filter needs is unknown: ${count} model${count === 1 ? "" : "s"}.`;
