// What the page shows, as its address: ?loss=huber#target=[1, 2]. The fragment never reaches a server's log.

const PLOTS = "compare";
const IN_TAB = "(in-tab)"; // stands for edits that are too long for an address
const LONGEST = 100_000;
const memory = (loss) => `lossd-edits-${loss}`;

/** `{loss, edits, atPlots}`, where `edits` holds the texts that differ from the example, by field. */
export function readAddress() {
  const edits = new URLSearchParams(location.hash.slice(1));
  const atPlots = edits.has(PLOTS);
  edits.delete(PLOTS);
  const loss = new URLSearchParams(location.search).get("loss");
  return { loss, edits: edits.has(IN_TAB) ? recall(loss) : edits, atPlots };
}

export function addressOf({ loss, edits, atPlots }) {
  const fragment = [atPlots && PLOTS, String(edits).length > LONGEST ? IN_TAB : String(edits)].filter(Boolean).join("&");
  return `?${new URLSearchParams({ loss })}${fragment && "#"}${fragment}`;
}

/** What was last typed for a loss in this tab. */
export const recall = (loss) => new URLSearchParams(sessionStorage.getItem(memory(loss)) ?? "");

export function remember({ loss, edits }) {
  try {
    sessionStorage.setItem(memory(loss), edits);
  } catch {
    sessionStorage.removeItem(memory(loss)); // too large to keep
  }
}
