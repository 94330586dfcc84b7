#include <gtest/gtest.h>

TEST(Cart, Passes) { EXPECT_EQ(1, 1); }
TEST(Cart, DISABLED_Later) { EXPECT_EQ(1, 2); }
TEST(Cart, Skips) { GTEST_SKIP(); }
TEST(Cart, FailsTwice) {
  EXPECT_EQ(1, 2);
  EXPECT_EQ(1, 3);
}

struct Stock : testing::Test {
  static void SetUpTestSuite() { FAIL() << "no database"; }
};
TEST_F(Stock, Counts) { EXPECT_EQ(1, 1); }
