<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="unittest.loader._FailedTest-20270102142800" tests="1" file="unittest/loader.py" time="0.003" timestamp="2027-01-02T14:28:00" failures="0" errors="1" skipped="0">
	<testcase classname="unittest.loader._FailedTest" name="broken_import" time="0.003" timestamp="2027-01-02T14:28:00" file="/usr/lib/python3.13/unittest/loader.py" line="32">
		<error type="ImportError" message="Failed to import test module: broken_import&#10;Traceback (most recent call last):&#10;  File &quot;/usr/lib/python3.13/unittest/loader.py&quot;, line 137, in loadTestsFromName&#10;    module = __import__(module_name)&#10;  File &quot;/kiln/repo/broken_import.py&quot;, line 1, in &lt;module&gt;&#10;    raise ImportError(&quot;no module named stock&quot;)&#10;ImportError: no module named stock&#10;"><![CDATA[ImportError: Failed to import test module: broken_import
Traceback (most recent call last):
  File "/usr/lib/python3.13/unittest/loader.py", line 137, in loadTestsFromName
    module = __import__(module_name)
  File "/kiln/repo/broken_import.py", line 1, in <module>
    raise ImportError("no module named stock")
ImportError: no module named stock

]]></error>
	</testcase>
</testsuite>
