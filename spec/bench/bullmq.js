// BullMQ with two worker processes. Prints the seconds for one job, whose result is read.
const { fork } = require("node:child_process");
const { once } = require("node:events");
const { Queue, QueueEvents, Worker } = require("bullmq");

const [path, kind, countText] = process.argv.slice(2);
const options = { connection: { path } };
const count = Number(countText);

async function work() {
  await new Worker("bench", async (job) => job.data, { ...options, concurrency: 50 }).waitUntilReady();
  process.on("disconnect", () => process.exit());
  process.send("ready");
}

async function bulk(queue, events) {
  let ended = 0;
  let sum = 0;
  const finished = new Promise((resolve) =>
    events.on("completed", ({ returnvalue }) => {
      sum += returnvalue;
      if (++ended === count) resolve();
    }));
  for (let first = 1; first <= count; first += 1000) {
    await queue.addBulk(Array.from({ length: 1000 }, (_, i) => ({ name: "job", data: first + i })));
  }
  await finished;
  return sum;
}

async function wait(queue, events) {
  let sum = 0;
  for (let i = 1; i <= count; i++) sum += await (await queue.add("job", i)).waitUntilFinished(events);
  return sum;
}

async function measure() {
  const queue = new Queue("bench", { ...options, streams: { events: { maxLen: 10 * count } } });
  const events = new QueueEvents("bench", { ...options, lastEventId: "0" });
  const workers = [1, 2].map(() => once(fork(__filename, [path, "work"]), "message"));
  await Promise.all([...workers, queue.waitUntilReady(), events.waitUntilReady()]);
  const began = performance.now();
  const sum = await { bulk, wait }[kind](queue, events);
  console.log((performance.now() - began) / 1000 / count);
  process.exit(sum === (count * (count + 1)) / 2 ? 0 : 1);
}

(kind === "work" ? work : measure)();
