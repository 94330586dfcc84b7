<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="unittest.suite._ErrorHolder-20270102142759" tests="1" file="unittest/suite.py" time="0.000" timestamp="0001-01-01T00:00:00" failures="0" errors="1" skipped="0">
	<testcase classname="" name="setUpClass (broken_class.Stock)" time="0.000" timestamp="0001-01-01T00:00:00">
		<error type="OSError" message="no database"><![CDATA[Traceback (most recent call last):
  File "/kiln/repo/broken_class.py", line 7, in setUpClass
    raise OSError("no database")
OSError: no database
]]></error>
	</testcase>
</testsuite>
