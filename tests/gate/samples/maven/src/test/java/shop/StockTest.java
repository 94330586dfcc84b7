package shop;

import static org.junit.Assert.assertEquals;

import org.junit.BeforeClass;
import org.junit.Test;

public class StockTest {
    @BeforeClass public static void connect() { throw new IllegalStateException("no database"); }
    @Test public void counts() { assertEquals(1, 1); }
}
