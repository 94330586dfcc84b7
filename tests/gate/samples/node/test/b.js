const assert = require("assert");
const { after, describe, it, test } = require("node:test");

describe("view", () => {
  it("renders", () => assert.equal(1, 2));
});

describe("messy", () => {
  after(() => { throw new Error("left open"); });
  it("counts", () => assert.equal(1, 1));
});

test("totals", async (t) => {
  await t.test("low", () => assert.equal(1, 1));
  assert.equal(1, 3);
});
