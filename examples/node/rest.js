// Calls lossd over REST with nothing but fetch:  node rest.js [http://localhost:8000]

const url = process.argv[2] ?? "http://localhost:8000";
const key = process.env.LOSSD_API_KEY;

async function gradient(loss, call) {
  const response = await fetch(`${url}/v1/gradient/${loss}`, {
    method: "POST",
    headers: key ? { authorization: `Bearer ${key}` } : {},
    body: JSON.stringify(call),
  });
  const reply = await response.json();
  if (!response.ok) throw new Error(`${reply.error.code}: ${reply.error.message}`);
  return reply;
}

const { value, gradients } = await gradient("cross_entropy", { logits: [[0.68, -0.8, 0.75]], target: [2] });
console.log(JSON.stringify({ value, gradient: gradients.logits[0] }));
