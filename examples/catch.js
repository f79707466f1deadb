// A game of catch that calls asyncrl for its paddles' moves. It needs only Node.js.
//
//   asyncrl train --simulators 7471 --dir runs/catch --stop return=0.9 &
//   node examples/catch.js runs/catch
//
// Sixteen games are played at once, as the agents of one connection. Each pays 1 for a catch, and
// -1 for a miss. Whenever the trainer is gone, this calls again and goes on where it was.

const fs = require("node:fs");
const net = require("node:net");
const { setTimeout: sleep } = require("node:timers/promises");

const WIDTH = 7, HEIGHT = 8, GAMES = 16;
const SPACES = {
  observation: {
    type: "Dict",
    spaces: {
      ball: { type: "Box", low: [0, 0], high: [WIDTH, HEIGHT] },
      paddle: { type: "Box", shape: [1], low: 0, high: WIDTH },
      action_mask: { type: "MultiBinary", n: 3 },
    },
  },
  action: { type: "Discrete", n: 3, start: -1 }, // Left, stay or right.
};

// As much of msgpack as this needs. A program of your own would use @msgpack/msgpack.

function encode(value) {
  const header = (tag, size) => Buffer.from([tag, size >> 8, size & 0xff]);
  if (typeof value === "boolean") return Buffer.from([value ? 0xc3 : 0xc2]);
  if (typeof value === "number") {
    const bytes = Buffer.alloc(9, 0xcb);
    bytes.writeDoubleBE(value, 1);
    return bytes;
  }
  if (typeof value === "string") {
    return Buffer.concat([header(0xda, Buffer.byteLength(value)), Buffer.from(value)]);
  }
  if (Array.isArray(value)) return Buffer.concat([header(0xdc, value.length), ...value.map(encode)]);
  const entries = Object.entries(value);
  return Buffer.concat([header(0xde, entries.length), ...entries.flat().map(encode)]);
}

/** Return the value in `bytes`, or throw a RangeError if it has not all come. */
function decode(bytes) {
  let at = 0;
  const whole = (size) => bytes.readUIntBE((at += size) - size, size);
  const map = (size) => Object.fromEntries(Array.from({ length: size }, () => [read(), read()]));
  const text = (size) => Buffer.from(Array.from({ length: size }, () => whole(1))).toString();
  function read() {
    const tag = whole(1);
    if (tag < 0x80 || tag >= 0xe0) return (tag << 24) >> 24;
    if (tag < 0x90 || tag === 0xde) return map(tag < 0x90 ? tag & 0xf : whole(2));
    if (tag >= 0xa0 && tag < 0xc0) return text(tag & 0x1f);
    if (tag === 0xd9 || tag === 0xda) return text(whole(tag - 0xd8));
    if (tag === 0xc0) return null;
    throw new Error(`unexpected msgpack type ${tag}`);
  }
  return read();
}

class Refusal extends Error {}

/** Connect to the run in `folder`, and return a function that sends a request and awaits its reply. */
async function connect(folder) {
  const read = (name) => fs.readFileSync(`${folder}/simulators/${name}`, "utf8").trim();
  const [host, port] = read("address").split(":");
  const token = read("token");
  const socket = net.connect({ host, port: Number(port), noDelay: true });
  const chunks = socket[Symbol.asyncIterator]();

  async function ask(request) {
    socket.write(encode(request));
    for (let bytes = Buffer.alloc(0); ; ) {
      const { value: chunk, done } = await chunks.next();
      if (done) throw new Error("the trainer hung up");
      bytes = Buffer.concat([bytes, chunk]);
      try {
        const reply = decode(bytes);
        if (reply.error) throw new Refusal(reply.error);
        return reply;
      } catch (error) {
        if (!(error instanceof RangeError)) throw error;
      }
    }
  }

  await ask({ token });
  await ask({ spaces: SPACES });
  return ask;
}

class Game {
  constructor() {
    this.column = Math.floor(Math.random() * WIDTH);
    this.paddle = Math.floor(Math.random() * WIDTH);
    this.height = HEIGHT;
  }

  move(direction) {
    this.paddle += direction;
    this.height -= 1;
  }

  request() {
    const isOver = this.height === 0;
    return {
      observation: {
        ball: [this.column, this.height],
        paddle: [this.paddle],
        action_mask: [this.paddle > 0, true, this.paddle < WIDTH - 1],
      },
      reward: isOver ? (this.paddle === this.column ? 1 : -1) : 0,
      terminated: isOver,
      resumed: this.height < HEIGHT, // Heeded only on a new connection.
    };
  }
}

async function play(folder) {
  const games = Array.from({ length: GAMES }, () => new Game());
  for (;;) {
    try {
      const ask = await connect(folder);
      for (;;) {
        const requests = Object.fromEntries(games.map((game, name) => [name, game.request()]));
        const { agents } = await ask({ agents: requests });
        for (const [name, answer] of Object.entries(agents)) {
          if ("action" in answer) games[name].move(answer.action);
          else games[name] = new Game();
        }
      }
    } catch (error) {
      if (error instanceof Refusal) throw error;
      await sleep(200);
    }
  }
}

play(process.argv[2]);
