<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="test_cart.Cart-20270102144345" tests="6" file="test_cart.py" time="0.002" timestamp="2027-01-02T14:43:45" failures="2" errors="1" skipped="2">
	<testcase classname="test_cart.Cart" name="test_passes" time="0.000" timestamp="2027-01-02T14:43:45" file="test_cart.py" line="5">
		<!--A docstring.-->
	</testcase>
	<testcase classname="test_cart.Cart" name="test_rates [tax] (rate=0.5)" time="0.000" timestamp="0001-01-01T00:00:00" file="test_cart.py" line="21">
		<failure type="AssertionError" message="1 != 0"><![CDATA[Traceback (most recent call last):
  File "/kiln/repo/test_cart.py", line 24, in test_rates
    self.assertEqual(rate % 2, 0)
    ~~~~~~~~~~~~~~~~^^^^^^^^^^^^^
AssertionError: 1 != 0
]]></failure>
	</testcase>
	<testcase classname="test_cart.Cart" name="test_rates [tax] (rate=1.5)" time="0.001" timestamp="2027-01-02T14:43:45" file="test_cart.py" line="21">
		<failure type="AssertionError" message="1 != 0"><![CDATA[Traceback (most recent call last):
  File "/kiln/repo/test_cart.py", line 24, in test_rates
    self.assertEqual(rate % 2, 0)
    ~~~~~~~~~~~~~~~~^^^^^^^^^^^^^
AssertionError: 1 != 0
]]></failure>
	</testcase>
	<testcase classname="test_cart.Cart" name="test_skipped" time="0.000" timestamp="2027-01-02T14:43:45" file="test_cart.py" line="9">
		<skipped type="skip" message="later"/>
	</testcase>
	<testcase classname="test_cart.Cart" name="test_known" time="0.001" timestamp="2027-01-02T14:43:45" file="test_cart.py" line="13">
		<skipped type="XFAIL" message="expected failure: (&lt;class 'AssertionError'&gt;, AssertionError('1 != 2'), &lt;traceback object at 0x7f4b26172840&gt;)"/>
	</testcase>
	<testcase classname="test_cart.Cart" name="test_unexpected_success" time="0.000" timestamp="2027-01-02T14:43:45" file="test_cart.py" line="17">
		<error type="UnexpectedSuccess" message="Unexpected success: This test was marked as expected failure but passed, please review it"/>
	</testcase>
</testsuite>
