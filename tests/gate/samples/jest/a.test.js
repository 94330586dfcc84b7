jest.retryTimes(2);
let tries = 0;

describe("view", () => {
  test("renders", () => expect(1).toBe(1));
  test.todo("prints");
  test.skip("scrolls", () => expect(1).toBe(2));
  test("flaky", () => expect(++tries).toBe(2));
  test("twin", () => expect(1).toBe(1));
  test("twin", () => expect(1).toBe(2));
});

afterAll(() => { throw new Error("left open"); });
