<?xml version="1.0" encoding="UTF-8"?>
<testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="https://maven.apache.org/surefire/maven-surefire-plugin/xsd/surefire-test-report.xsd" name="shop.CartTest" time="0.127" tests="6" errors="0" skipped="1" failures="3">
  
  <testcase name="passes" classname="shop.CartTest" time="0.012"/>
  <testcase name="hopeless" classname="shop.CartTest" time="0.015">
    <failure message="expected:&lt;1&gt; but was:&lt;2&gt;" type="java.lang.AssertionError"><![CDATA[java.lang.AssertionError: expected:<1> but was:<2>
	at shop.CartTest.hopeless(CartTest.java:13)
]]></failure>
    <rerunFailure message="expected:&lt;1&gt; but was:&lt;2&gt;" type="java.lang.AssertionError">
      <stackTrace><![CDATA[java.lang.AssertionError: expected:<1> but was:<2>
	at shop.CartTest.hopeless(CartTest.java:13)
]]></stackTrace>
    </rerunFailure>
  </testcase>
  <testcase name="flaky" classname="shop.CartTest" time="0">
    <flakyFailure message="expected:&lt;2&gt; but was:&lt;1&gt;" type="java.lang.AssertionError">
      <stackTrace><![CDATA[java.lang.AssertionError: expected:<2> but was:<1>
	at shop.CartTest.flaky(CartTest.java:12)
]]></stackTrace>
    </flakyFailure>
  </testcase>
  <testcase name="ignored" classname="shop.CartTest" time="0">
    <skipped/>
  </testcase>
</testsuite>