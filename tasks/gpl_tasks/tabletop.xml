<mujoco model="tabletop">
  <size memory="1M"/>
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <default>
    <geom type="box" solref="0.01 1"/>
    <joint type="slide"/>
    <default class="finger">
      <joint range="0 0.04" armature="0.1"/>
      <geom size="0.004 0.012 0.025" mass="0.05" contype="2" conaffinity="1" rgba="0.2 0.45 0.85 1"/>
    </default>
  </default>
  <worldbody>
    <camera name="front" pos="0 -0.36 0.5" xyaxes="1 0 0 0 0.79 0.613" fovy="33"/>
    <geom name="table" type="plane" size="2 2 0.1" friction="0.4" rgba="0.87 0.84 0.78 1"/>
    <!-- The gripper's origin is the point between its fingertips. -->
    <body name="gripper" gravcomp="1">
      <joint name="x" axis="1 0 0"/>
      <joint name="y" axis="0 1 0"/>
      <joint name="z" axis="0 0 1"/>
      <joint name="yaw" type="hinge" axis="0 0 1" armature="0.005"/>
      <geom pos="0 0 0.045" size="0.048 0.008 0.005" mass="0.4" contype="2" conaffinity="1" rgba="0.2 0.22 0.27 1"/>
      <body name="left_finger" childclass="finger" gravcomp="1">
        <joint name="left_finger" axis="-1 0 0"/>
        <geom name="left_finger" pos="-0.004 0 0.015"/>
      </body>
      <body name="right_finger" childclass="finger" gravcomp="1">
        <joint name="right_finger" axis="1 0 0"/>
        <geom name="right_finger" pos="0.004 0 0.015"/>
      </body>
    </body>
  </worldbody>
  <equality>
    <joint joint1="left_finger" joint2="right_finger" solref="0.01 1"/>
  </equality>
  <actuator>
    <position joint="x" kp="2000" dampratio="1" forcerange="-30 30"/>
    <position joint="y" kp="2000" dampratio="1" forcerange="-30 30"/>
    <position joint="z" kp="2000" dampratio="1" forcerange="-30 30"/>
    <position joint="yaw" kp="20" dampratio="1" forcerange="-2 2"/>
    <position joint="left_finger" kp="400" kv="20"/>
    <position joint="right_finger" kp="400" kv="20"/>
  </actuator>
</mujoco>
