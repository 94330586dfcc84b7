const assert = require("assert");
const { describe, it, test } = require("node:test");

describe("view", () => {
  it("renders", () => assert.equal(1, 1));
  it.todo("prints");
  it.todo("saves", () => assert.equal(1, 2));
  it.skip("scrolls", () => assert.equal(1, 2));
  it("known", { expectFailure: true }, () => assert.equal(1, 2));
});

test("rates", async (t) => {
  await t.test("low", () => assert.equal(1, 1));
  await t.test("high", () => assert.equal(1, 2));
});
