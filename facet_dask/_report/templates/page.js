const programmes = JSON.parse(document.getElementById("index").textContent);
const search = document.getElementById("search");
const MOST_SUGGESTIONS = 8;

// Every listed gene, by its symbol and by its identifier in lower case, with where it is listed.
const genes = new Map();
programmes.forEach(({ lists }, number) => {
  for (const list of lists) {
    list.symbols.forEach((symbol, place) => {
      const names = [symbol, list.identifiers[place] ?? symbol].map((name) => name.toLowerCase());
      for (const name of new Set(names)) {
        if (!genes.has(name)) genes.set(name, { symbol, places: [] });
        genes.get(name).places.push({ number, list, rank: list.ranks[place] });
      }
    });
  }
});

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Lists are pasted from anywhere: with commas, tabs, quotes or brackets. A name may have spaces.
function wordsOf(query) {
  const split = (text, [separator, ...finer]) => {
    const name = text.trim();
    if (!separator || genes.has(name.toLowerCase())) return [name];
    return name.split(separator).flatMap((part) => split(part, finer));
  };
  return [...new Set(split(query, [/[,;]/, /\s+/, /["'[\]]/]).filter(Boolean))];
}

// Whether one added, dropped, changed or swapped letter turns one name into the other.
function isOneSlipApart(a, b) {
  let start = 0;
  while (start < a.length && a[start] === b[start]) start++;
  const [x, y] = [a.slice(start), b.slice(start)];
  const swapped = x[1] + x[0] + x.slice(2);
  return x.slice(1) === y.slice(1) || x.slice(1) === y || x === y.slice(1) || swapped === y;
}

function nearNames(word) {
  const typed = word.toLowerCase();
  const longer = [], misspelt = [];
  for (const [name, { symbol }] of genes) {
    if (name.startsWith(typed)) longer.push(symbol);
    else if (typed.length > 3 && isOneSlipApart(typed, name)) misspelt.push(symbol);
  }
  longer.sort((a, b) => a.length - b.length || a.localeCompare(b));
  return [...new Set([...longer, ...misspelt.sort()])].slice(0, MOST_SUGGESTIONS);
}

function describeHit({ symbol, places }) {
  const numbers = [...new Set(places.map(({ number }) => number))];
  const rows = numbers.map((number) => {
    const ranks = places
      .filter((place) => place.number === number)
      .map(({ list, rank }) => `${list.kind} ${rank} of ${list.total}${list.falls ? " (falls)" : ""}`);
    const link = element("a", { href: `#programme-${number}` }, `${number} ${programmes[number].name}`);
    return element("li", {}, link, `: ${ranks.join(", ")}`);
  });
  const count = ` is in ${numbers.length} of ${programmes.length} programmes.`;
  return element("li", {}, element("b", {}, symbol), count, element("ul", {}, ...rows));
}

function describeMiss(word, words) {
  const choose = (symbol) => () => find(words.map((old) => (old === word ? symbol : old)).join(", "));
  const near = nearNames(word).flatMap((symbol) => [" ", element("button", { onclick: choose(symbol) }, symbol)]);
  const offer = near.length ? " Similar names:" : "";
  return element("li", {}, element("b", {}, word), ` is in no programme.${offer}`, ...near);
}

function find(query) {
  if (search.value !== query) search.value = query;
  const words = wordsOf(query);
  const hits = words.map((word) => genes.get(word.toLowerCase()));
  const answers = words.map((word, place) => (hits[place] ? describeHit(hits[place]) : describeMiss(word, words)));
  document.getElementById("found").replaceChildren(...answers);

  const found = hits.filter(Boolean);
  const numbers = new Set(found.flatMap(({ places }) => places.map(({ number }) => number)));
  const symbols = new Set(found.map(({ symbol }) => symbol));
  for (const part of document.querySelectorAll("[data-programme]")) {
    part.classList.toggle("unmatched", numbers.size > 0 && !numbers.has(Number(part.dataset.programme)));
  }
  for (const row of document.querySelectorAll(".loadings tr")) {
    row.classList.toggle("hit", symbols.has(row.cells[0].textContent));
  }
  document.getElementById("filtered").hidden = numbers.size === 0;
}

async function copy(text, button) {
  // Browsers offer no clipboard to a page that comes over plain HTTP.
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Not allowed: download it";
  }
  setTimeout(() => (button.textContent = "Copy"), 2500);
}

function download(text, name) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/plain" }));
  element("a", { href, download: name }).click();
}

for (const button of document.querySelectorAll("[data-action]")) {
  button.addEventListener("click", () => {
    const number = button.closest("article").dataset.programme;
    const list = programmes[number].lists[button.closest("[data-list]").dataset.list];
    const text = [...new Set(list.symbols)].join("\n") + "\n";
    if (button.dataset.action === "copy") copy(text, button);
    else download(text, `programme-${number}-${list.falls ? "falling-" : ""}${list.kind}s.txt`);
  });
}
search.addEventListener("input", () => find(search.value));
document.getElementById("clear").addEventListener("click", () => find(""));
