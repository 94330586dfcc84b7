<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="test_cart.Messy-20270102144345" tests="2" file="test_cart.py" time="0.000" timestamp="2027-01-02T14:43:45" failures="1" errors="1" skipped="0">
	<testcase classname="test_cart.Messy" name="test_fails_twice" time="0.000" timestamp="0001-01-01T00:00:00" file="test_cart.py" line="38">
		<failure type="AssertionError" message="1 != 2"><![CDATA[Traceback (most recent call last):
  File "/kiln/repo/test_cart.py", line 39, in test_fails_twice
    self.assertEqual(1, 2)
    ~~~~~~~~~~~~~~~~^^^^^^
AssertionError: 1 != 2
]]></failure>
	</testcase>
	<testcase classname="test_cart.Messy" name="test_fails_twice" time="0.000" timestamp="2027-01-02T14:43:45" file="test_cart.py" line="38">
		<error type="OSError" message="left open"><![CDATA[Traceback (most recent call last):
  File "/kiln/repo/test_cart.py", line 36, in tearDown
    raise OSError("left open")
OSError: left open
]]></error>
	</testcase>
</testsuite>
