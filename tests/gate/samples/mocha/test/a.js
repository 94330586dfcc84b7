const assert = require("assert");
let tries = 0;

describe("view", function () {
  this.retries(2);
  it("renders", () => assert.equal(1, 1));
  it("prints");
  it.skip("scrolls", () => assert.equal(1, 2));
  it("flaky", () => assert.equal(++tries, 2));
});
