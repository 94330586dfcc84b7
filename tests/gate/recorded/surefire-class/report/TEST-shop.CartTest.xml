<?xml version="1.0" encoding="UTF-8"?>
<testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="https://maven.apache.org/surefire/maven-surefire-plugin/xsd/surefire-test-report.xsd" name="shop.CartTest" time="0.111" tests="4" errors="0" skipped="1" failures="2">
  
  <testcase name="passes" classname="shop.CartTest" time="0.019"/>
  <testcase name="hopeless" classname="shop.CartTest" time="0.009">
    <failure message="expected:&lt;1&gt; but was:&lt;2&gt;" type="java.lang.AssertionError"><![CDATA[java.lang.AssertionError: expected:<1> but was:<2>
	at shop.CartTest.hopeless(CartTest.java:13)
]]></failure>
  </testcase>
  <testcase name="flaky" classname="shop.CartTest" time="0">
    <failure message="expected:&lt;2&gt; but was:&lt;1&gt;" type="java.lang.AssertionError"><![CDATA[java.lang.AssertionError: expected:<2> but was:<1>
	at shop.CartTest.flaky(CartTest.java:12)
]]></failure>
  </testcase>
  <testcase name="ignored" classname="shop.CartTest" time="0">
    <skipped/>
  </testcase>
</testsuite>