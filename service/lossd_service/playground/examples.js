// The catalogue has an example for a loss's usual inputs. These are the same example in its other forms.

const depth = (value) => (Array.isArray(value) ? 1 + depth(value[0]) : 0);
const round = (x) => Math.round(x * 100) / 100;
const each = (value, change) => (Array.isArray(value) ? value.map((it) => each(it, change)) : round(change(value)));

function softmax(value, axis) {
  if (depth(value) > 1 && axis !== 0) return value.map((it) => softmax(it, axis - 1));
  const total = value.reduce((sum, z) => sum + Math.exp(z), 0);
  return each(value, (z) => Math.exp(z) / total);
}

function converted(loss, from, to) {
  const value = loss.example[from];
  if (to === "log_prediction") return each(value, Math.log);
  if (to === "prediction" && from === "log_prediction") return each(value, Math.exp);
  if (to === "logits" && from === "probabilities") return each(value, Math.log);
  if (to !== "probabilities") return value;
  const hasClasses = loss.term === "row" || depth(value) > depth(loss.example.target);
  return hasClasses ? softmax(value, -1) : each(value, (z) => 1 / (1 + Math.exp(-z)));
}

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
  const usual = loss.forms[0][0];
  const { [usual]: output, ...rest } = loss.example;
  const found = loss.forms.map((required) => ({
    label: required[0],
    required,
    example: { [required[0]]: required[0] === usual ? output : converted(loss, usual, required[0]), ...rest },
  }));
  if (loss.linear && depth(output) <= 2) {
    const required = ["features", "coefficients", ...loss.forms[0].slice(1)];
    found.push({ label: "linear model", required, example: { ...linear(output), ...rest } });
  }
  return found;
}
