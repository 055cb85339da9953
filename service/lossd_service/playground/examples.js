// The catalogue has an example for each of a loss's forms. This adds one for its linear model.

const LINEAR_OUTPUTS = ["log_prediction", "logits", "prediction"]; // a linear model stands for the first that a loss has

const depth = (value) => (Array.isArray(value) ? 1 + depth(value[0]) : 0);
const round = (x) => Math.round(x * 100) / 100;

function linear(output) {
  const classes = depth(output) > 1 ? output[0].length : 0;
  const weights = (c) => [round(0.5 - 0.4 * c), round(0.3 * c - 0.2)];
  return {
    features: output.map((_, i) => [1 + i, 2 - 0.5 * i]),
    coefficients: classes ? Array.from({ length: classes }, (_, c) => weights(c)) : weights(0),
  };
}

/** Each way to call the loss, as `{label, required, example}`. */
export function ways(loss) {
  const found = loss.forms.map((required, i) => ({ label: required[0], required, example: loss.examples[i] }));
  const replaced = loss.linear && LINEAR_OUTPUTS.flatMap((name) => found.filter(({ label }) => label === name))[0];
  if (!replaced || depth(replaced.example[replaced.label]) > 2) return found;
  const { [replaced.label]: output, ...rest } = replaced.example;
  const required = ["features", "coefficients", ...replaced.required.slice(1)];
  return [...found, { label: "linear model", required, example: { ...linear(output), ...rest } }];
}
