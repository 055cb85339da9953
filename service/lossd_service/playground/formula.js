// A loss's formula, and what its letters stand for.

import { element, prose } from "./dom.js";

/** Each letter that the catalogue uses without defining it: the inputs that give it a meaning, and that meaning. */
const SYMBOLS = [
  ["p", ["prediction"], "`prediction`"],
  ["z", ["logits"], "`logits`"],
  ["q", ["logits", "probabilities"], "the probabilities (from `logits`, their sigmoid or softmax)"],
  ["t", ["target"], "`target`"],
  ["y", ["target"], "the sign of `target`: +1 for 1, and −1 for 0 or −1"],
  ["w", ["coefficients"], "`coefficients`"],
  ["C", [], "the number of classes"],
  ["σ", [], "the sigmoid"],
];

/** Sets p_t, Σ_{c≠t} and e^(−y p) with real subscripts and superscripts. */
export function typeset(formula) {
  const script = (text, i) => {
    const tag = text[0] === "_" ? "sub" : "sup";
    return i % 2 ? element(tag, {}, text.slice(1).replace(/^[{(](.*)[})]$/, "$1")) : text;
  };
  const scripts = /([_^](?:\{[^{}]*\}|\([^()]*\)|\p{L}(?!\p{L})))/u;
  return prose(formula).flatMap((part) => (typeof part === "string" ? part.split(scripts).map(script) : part));
}

export function explainSymbols({ formula, forms }) {
  const words = formula.match(/\p{L}+/gu) ?? [];
  const isDefined = (letter) => new RegExp(`(where|and|,) ${letter} (=|is) `).test(formula);
  const applies = ([letter, inputs]) =>
    words.includes(letter) && !isDefined(letter) && (!inputs.length || inputs.some((it) => forms.flat().includes(it)));
  return SYMBOLS.filter(applies).map(([letter, , meaning]) =>
    element("span", {}, element("var", {}, letter), " is ", prose(meaning)),
  );
}
