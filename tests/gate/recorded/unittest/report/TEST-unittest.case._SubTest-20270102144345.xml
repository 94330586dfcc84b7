<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="unittest.case._SubTest-20270102144345" tests="1" file="unittest/case.py" time="0.000" timestamp="2027-01-02T14:43:45" failures="0" errors="0" skipped="1">
	<testcase classname="test_cart.Cart" name="test_some_skipped (rate=1)" time="0.000" timestamp="2027-01-02T14:43:45" file="test_cart.py" line="26">
		<skipped type="skip" message="later"/>
	</testcase>
</testsuite>
