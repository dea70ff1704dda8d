# Compiles @@top with virtual pins. Results go to syn/quartus.
# usage: quartus_sh -t syn/quartus.tcl [FAMILY DEVICE]
# This script has not been run by its authors, who have no Quartus.
load_package flow
set here [file dirname [file normalize [info script]]]
set target [expr {$argc > 1 ? $argv : {"Cyclone V" 5CSEBA6U23I7}}]
file mkdir $here/quartus
cd $here/quartus

project_new @@top -overwrite
set_global_assignment -name FAMILY [lindex $target 0]
set_global_assignment -name DEVICE [lindex $target 1]
set_global_assignment -name TOP_LEVEL_ENTITY @@top
foreach source {@@sources} {
    set_global_assignment -name VERILOG_FILE ../../rtl/$source
}
foreach rom [glob -nocomplain -directory $here/../rtl *.hex] {
    file copy -force $rom .
}
set_global_assignment -name SDC_FILE ../@@top.sdc
foreach pins {aresetn s_axis_* m_axis_*} {
    set_instance_assignment -name VIRTUAL_PIN ON -to $pins
}
execute_flow -compile
project_close
