<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="unittest.suite._ErrorHolder-20270102144345" tests="1" file="unittest/suite.py" time="0.000" timestamp="0001-01-01T00:00:00" failures="0" errors="1" skipped="0">
	<testcase classname="" name="tearDownClass (test_cart.Stock)" time="0.000" timestamp="0001-01-01T00:00:00" file="test_cart.py" line="47">
		<error type="OSError" message="left open"><![CDATA[Traceback (most recent call last):
  File "/kiln/repo/test_cart.py", line 45, in tearDownClass
    raise OSError("left open")
OSError: left open
]]></error>
	</testcase>
</testsuite>
