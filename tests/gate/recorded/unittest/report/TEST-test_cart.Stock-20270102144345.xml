<?xml version="1.0" encoding="UTF-8"?>
<testsuite name="test_cart.Stock-20270102144345" tests="1" file="test_cart.py" time="0.000" timestamp="2027-01-02T14:43:45" failures="0" errors="0" skipped="0">
	<testcase classname="test_cart.Stock" name="test_count" time="0.000" timestamp="2027-01-02T14:43:45" file="test_cart.py" line="47"/>
</testsuite>
