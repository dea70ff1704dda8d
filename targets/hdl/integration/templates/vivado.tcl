# Synthesises, places and routes @@top out of context. Results go to syn/vivado.
# usage: vivado -mode batch -source syn/vivado.tcl [-tclargs PART]
# This script has not been run by its authors, who have no Vivado.
set here [file dirname [file normalize [info script]]]
set part [expr {$argc > 0 ? [lindex $argv 0] : "@@part"}]
file mkdir $here/vivado
cd $here/vivado

foreach source {@@sources} {
    read_verilog [list $here/../rtl/$source]
}
foreach rom [glob -nocomplain -directory $here/../rtl *.hex] {
    file copy -force $rom .
}
read_xdc -mode out_of_context [list $here/@@top.xdc]

synth_design -top @@top -part $part -mode out_of_context
opt_design
place_design
route_design
report_utilization -hierarchical -file utilization.txt
report_timing_summary -file timing.txt
write_checkpoint -force @@top.dcp
