// Names as labels: short, different from each other, and still text.

// Terminal escapes, and the marks that reorder or break a line.
const CONTROL = /[\p{Cc}\u2028\u2029\u202a-\u202e\u2066-\u2069]/gu;

export function printable(text) {
  return text.replace(CONTROL, (mark) => {
    const code = mark.codePointAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

// Plotly reads a subset of HTML in every label.
export function chartText(text) {
  return printable(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

export function elided(text, length) {
  const [marks, head] = [[...text], Math.floor(length / 2)];
  return marks.length <= length ? text : `${marks.slice(0, head).join("")}…${marks.slice(head + 1 - length).join("")}`;
}

// Names that would read the same give up the words that they share instead.
export function distinctLabels(names, length) {
  const alike = (labels) =>
    [...Map.groupBy(names.keys(), (place) => labels[place]).values()].filter((places) => places.length > 1);
  const labels = names.map((name) => elided(name, length));
  for (const places of alike(labels)) {
    const words = places.map((place) => names[place].split(/(?<=[-_./@ ])/));
    const isShared = (word) => words.every((others) => others.includes(word));
    places.forEach((place, i) => {
      const kept = [...words[i]];
      const text = () => kept.join("").replace(/[-_./ ]?…+/g, "…");
      for (let at = kept.length - 1; at > 0 && text().length > length; at--) if (isShared(kept[at])) kept[at] = "…";
      labels[place] = elided(text(), length);
    });
  }
  for (const places of alike(labels)) places.forEach((place, i) => labels[place] += ` (${i + 1})`);
  return labels;
}

// Each point's name goes to the nearest free place around it, with a line back to the point if that is far.
export function pointLabels(chart, given, labels, hasLines) {
  const { xaxis, yaxis } = chart._fullLayout;
  const points = labels.map((label, i) => ({ label, x: xaxis.d2l(given[i].x), y: yaxis.d2l(given[i].y) }));
  const taken = points.map(({ x, y }) => ({ x: xaxis.l2p(x), y: yaxis.l2p(y), w: 6, h: 6 }));
  const [beside, diagonal] = [[[1, 0], [-1, 0], [0, -1], [0, 1]], [[-1, -1], [1, 1], [1, -1], [-1, 1]]];
  // A front's steps and a prediction's interval run straight through the point.
  const ways = hasLines ? [...diagonal, ...beside] : [...beside, ...diagonal];
  return points.flatMap(({ label, x, y }, i) => {
    const [at, w, h] = [taken[i], label.length * 3.2 + 3, 7];
    const places = [8, 22, 38, 56].flatMap((gap) =>
      ways.map(([dx, dy]) => ({ x: at.x + dx * (w + gap), y: at.y + dy * (h + gap), w, h, gap }))
    );
    const isInside = (p) => p.x > w && p.x < xaxis._length - w && p.y > h && p.y < yaxis._length - h;
    const isFree = (p) => taken.every((t) => Math.abs(t.x - p.x) > t.w + w || Math.abs(t.y - p.y) > t.h + h);
    const place = places.find((p) => isInside(p) && isFree(p));
    if (!place) return [];
    taken.push(place);
    const arrow = { arrowhead: 0, arrowwidth: 0.7, standoff: 5, arrowcolor: place.gap > 8 ? "#8b95a1" : "transparent" };
    const offset = { ax: place.x - at.x, ay: place.y - at.y };
    return { text: chartText(label), x, y, ...offset, ...arrow, font: { size: 11 }, borderpad: 0 };
  });
}
