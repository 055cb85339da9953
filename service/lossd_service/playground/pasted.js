// A tensor from text as people type or paste it: JSON, what Python prints, or a spreadsheet's cells.

/** `choices` are texts that say without doubt what the text may have meant. */
export class Unreadable extends Error {
  constructor(message, choices = []) {
    super(message);
    this.choices = choices;
  }
}

export const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const WORDS = new Map([["true", true], ["false", false], ["nan", null], ["null", null], ["none", null]]);
const THOUSANDS = /^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?%?$/;
const DECIMAL_COMMA = /^[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?(e[-+]?\d+|%)?$/i;
const BRACKETS = "check the brackets: write [1, 2] or [[1, 2], [3, 4]]";

const quoted = (text) => `“${text.length > 40 ? `${text.slice(0, 40)}…` : text}”`;
const refuse = (message, choices) => {
  throw new Unreadable(message, choices);
};

/** `{value, shape, heading}`. Infinities are strings and NaN is null, as in the service's JSON. */
export function readTensor(text) {
  const plain = text.replace(/[−–]/g, "-").replace(/[\u200b-\u200f\ufeff]/g, "");
  if (/\.\.\.|…/.test(plain)) refuse("“...” stands for numbers that were left out: print them all with .tolist()");
  const isCode = /\[|\w\(|^\s*\(.*, /.test(plain);
  const read = isCode ? { value: readCode(plain) } : readCells(plain);
  return { ...read, shape: shapeOf(read.value) };
}

export const writeTensor = (value) => JSON.stringify(value).replaceAll(",", ", ").replaceAll("], ", "],\n ");

function shapeOf(value) {
  if (!Array.isArray(value)) return [];
  const shapes = value.map(shapeOf);
  const odd = shapes.findIndex((shape) => String(shape) !== String(shapes[0]));
  const size = (i) => (shapes[i].length ? shapes[i].join(" × ") : "1, with no brackets");
  if (odd >= 0) refuse(`the rows differ in length: row 1 has ${size(0)} and row ${odd + 1} has ${size(odd)}`);
  return [value.length, ...(shapes[0] ?? [])];
}

function readNumber(token) {
  const word = token.toLowerCase().replace(/^["'](.*)["']$/, "$1").replace(/\b(np|numpy|math|torch)\./, "");
  if (WORDS.has(word)) return WORDS.get(word);
  const digits = word.replace(/%$/, "e-2").replace(/(inf(inity)?|∞)$/, "1e999");
  if (!NUMBER.test(digits)) refuse(`${quoted(token)} is not a number`);
  return Number.isFinite(Number(digits)) ? Number(digits) : String(Number(digits));
}

/** Lists with commas or spaces, inside any calls such as `tensor(…, grad_fn=<…>)`. */
function readCode(text) {
  const bare = text
    .replace(/^\s*(Parameter containing:|\w+\s*=)/, "")
    .replace(/^\s*<tf\..*?numpy=(.*)>\s*$/s, "$1")
    .replace(/,\s*\w+=(\([^()]*\)|<[^<>]*>|[^,()\s]+)/g, "")
    .replace(/\b[a-z_][\w.]*\(/gi, "(");
  const grouped = /(?<![\d.])[1-9]\d{0,2},\d{3}(?!\d)/.test(bare) && /\d, +[-+.\d]|,0\d\d/.test(bare);
  if (grouped || (/\d,\d/.test(bare) && /\d +[-+.\d]/.test(bare))) {
    refuse("between brackets every comma starts a new number: write 1250.5, not 1,250.5 or 1250,5");
  }
  if (/[,[(]\s*,/.test(bare)) refuse("a number is missing before a comma");
  const open = [{ items: [] }];
  for (const token of bare.match(/[[\]()]|[^\s,[\]()]+/g)) {
    if (token === "[" || token === "(") open.push({ items: [], end: token === "[" ? "]" : ")" });
    else if (token === "]" || token === ")") {
      const { items, end } = open.pop();
      if (token !== end) refuse(BRACKETS);
      open.at(-1).items.push(end === ")" ? alone(items) : items);
    } else open.at(-1).items.push(readNumber(token));
  }
  return open.length === 1 ? alone(open[0].items) : refuse(BRACKETS);
}

const alone = (items) => (items.length === 1 ? items[0] : items);

/** A column or a row gives a vector, and a block gives a matrix. */
function readCells(text) {
  const lines = text
    .replace(/ ?[$€£¥]|[\u00a0\u202f]|(?<=\d)['’](?=\d{3})| (?=%)/g, "")
    .replace(/, *\n|,\s*$/g, ", ")
    .replace(/^( *\n)+|[ ,\n]+$/g, "")
    .split("\n");
  const heading = lines.length > 1 && isHeading(lines[0]) ? lines.shift().trim() : undefined;
  const delimiter = ["\t", ";"].find((it) => text.includes(it));
  const split = (line) => {
    const joined = line.trim().replace(/^-?\d{1,3}( \d{3})+,\d+$/, (number) => number.replaceAll(" ", ""));
    if (!delimiter) return joined.split(/ *, +| +,? */);
    return line.split(delimiter).map((cell) => cell.trim().replace(/(?<=\d) (?=\d{3}\b)/g, ""));
  };
  const rows = lines.map(split);
  const doubtful = rows.flat().find((cell) => cell.includes(","));
  if (!doubtful) return { value: readRows(rows), heading };

  // A comma may part numbers, group thousands or mark decimals. It does whichever fits every cell.
  const each = (change) => rows.map((row) => row.map(change));
  const asDecimal = (cell) => cell.replaceAll(".", "").replace(",", ".");
  const readings = [
    each((cell) => (THOUSANDS.test(cell) ? cell.replaceAll(",", "") : cell)),
    each((cell) => (DECIMAL_COMMA.test(cell) ? asDecimal(cell) : cell.replace(".", ","))),
    lines.map((line) => line.trim().split(/ *, */)),
  ];
  const fitting = readings.filter(fits).map(readRows);
  if (fitting.length > 1) refuse(`${quoted(doubtful)} can be read in several ways. Which is it?`, fitting.map(writeTensor));
  if (fitting.length) return { value: fitting[0], heading };
  shapeOf(readRows(delimiter ? each((cell) => cell.replace(/[,.]/g, "")) : readings[2]));
  return refuse(`${quoted(doubtful)} does not use commas and points as the other numbers do`);
}

function readRows(rows) {
  const cell = (text, row, column) =>
    text ? readNumber(text) : refuse(`the cell in row ${row + 1}, column ${column + 1} is empty`);
  const numbers = rows.map((row, i) => row.map((text, k) => cell(text, i, k)));
  return alone(numbers.every((row) => row.length === 1) ? numbers.flat() : numbers);
}

function fits(rows) {
  try {
    return Boolean(shapeOf(readRows(rows)));
  } catch {
    return false;
  }
}

const isHeading = (line) => /^\s*"?\p{L}/u.test(line) && !line.split(/[\t;,]/).some((cell) => fits([[cell.trim()]]));
