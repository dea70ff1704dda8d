# Synthesises, places and routes dense out of context. Results go to syn/vivado.
# usage: vivado -mode batch -source syn/vivado.tcl [-tclargs PART]
# This script has not been run by its authors, who have no Vivado.
set here [file dirname [file normalize [info script]]]
set part [expr {$argc > 0 ? [lindex $argv 0] : "xc7z020clg400-1"}]
file mkdir $here/vivado
cd $here/vivado

foreach source {dense.v dense_memories.v} {
    read_verilog [list $here/../rtl/$source]
}
foreach rom [glob -nocomplain -directory $here/../rtl *.hex] {
    file copy -force $rom .
}
read_xdc -mode out_of_context [list $here/dense.xdc]

synth_design -top dense -part $part -mode out_of_context
opt_design
place_design
route_design
report_utilization -hierarchical -file utilization.txt
report_timing_summary -file timing.txt
write_checkpoint -force dense.dcp
