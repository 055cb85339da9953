// Calls lossd over gRPC, straight from the protos, with raw tensors:  node grpc.js [localhost:50051]

import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const protos = fileURLToPath(new URL("../../protos", import.meta.url));
const { lossd } = grpc.loadPackageDefinition(
  await protoLoader.load("lossd/v1/lossd.proto", { includeDirs: [protos] }),
);
const client = new lossd.v1.LossService(process.argv[2] ?? "localhost:50051", grpc.credentials.createInsecure(), {
  "grpc.max_receive_message_length": -1, // the default is 4 MB
});
const metadata = new grpc.Metadata();
if (process.env.LOSSD_API_KEY) metadata.set("authorization", `Bearer ${process.env.LOSSD_API_KEY}`);

const tensor = (dtype, shape, array) => ({ dtype, shape, data: Buffer.from(array.buffer) });
// A Buffer may start anywhere in its memory, and a Float32Array may not, so this copies.
const floats = ({ data }) => new Float32Array(Uint8Array.from(data).buffer);

const request = {
  loss: "cross_entropy",
  inputs: {
    logits: tensor("float32", [1, 3], Float32Array.of(0.68, -0.8, 0.75)),
    target: tensor("int32", [1], Int32Array.of(2)),
  },
};
const { result } = await promisify(client.gradient.bind(client))(request, metadata);
console.log(JSON.stringify({ value: result.value, gradient: [...floats(result.gradients.logits)] }));
client.close();
