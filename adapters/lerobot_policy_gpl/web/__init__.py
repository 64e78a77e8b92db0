"""The web console.

A control loop publishes snapshots to its `RobotPanel`, and polls it for commands. The web server runs on another thread
and uses only the panels, so no control loop ever waits for a browser.
"""
