package shop;

import static org.junit.Assert.assertEquals;

import org.junit.Ignore;
import org.junit.Test;

public class CartTest {
    static int tries;

    @Test public void passes() { assertEquals(1, 1); }
    @Test public void flaky() { assertEquals(2, ++tries); }
    @Test public void hopeless() { assertEquals(1, 2); }
    @Ignore @Test public void ignored() { assertEquals(1, 2); }
}
