# Builds a PYNQ overlay of @@top for the @@title: board/@@top.bit and board/@@top.hwh.
# usage: vivado -mode batch -source board/build.tcl
# This script has not been run by its authors, who have no Vivado.
set here [file dirname [file normalize [info script]]]
file delete $here/@@top.bit $here/@@top.hwh
source $here/package_ip.tcl

puts "hwexport: block design"
set project $here/vivado/overlay
create_project -force overlay $project -part @@part
set boards [get_board_parts -quiet -latest_file_version @@board_part]
if {[llength $boards] == 0} {
    error "Vivado lacks the board files of the @@title. Install them from the Vivado Store."
}
set_property board_part [lindex $boards end] [current_project]
set_property ip_repo_paths [list $here/vivado/ip] [current_project]
update_ip_catalog
create_bd_design system

proc add_cell {kind name settings} {
    create_bd_cell -type ip -vlnv [lindex [get_ipdefs xilinx.com:ip:$kind:*] end] $name
    if {[llength $settings] > 0} {
        set_property -dict $settings [get_bd_cells $name]
    }
}
proc join_bus {master slave} {
    connect_bd_intf_net [get_bd_intf_pins $master] [get_bd_intf_pins $slave]
}
proc join_wire {source sinks} {
    foreach sink $sinks {
        connect_bd_net [get_bd_pins $source] [get_bd_pins $sink]
    }
}

@@processor

set inputs {@@inputs}
set streams [concat $inputs {@@outputs}]
create_bd_cell -type ip -vlnv hwexport:user:@@top:1.0 core
add_cell proc_sys_reset resets {}
add_cell smartconnect control [list CONFIG.NUM_SI 1 CONFIG.NUM_MI [llength $streams]]
add_cell smartconnect memory [list CONFIG.NUM_SI [llength $streams] CONFIG.NUM_MI 1]
join_bus $control_port control/S00_AXI
join_bus memory/M00_AXI $memory_port
lappend clocked core/aclk control/aclk memory/aclk resets/slowest_sync_clk
set released {core/aresetn control/aresetn memory/aresetn}

# Each stream has a DMA in simple mode. The longest length register allows 64 MiB a transfer.
set index 0
foreach stream $streams {
    set dma dma_$stream
    set settings [list CONFIG.c_include_sg 0 CONFIG.c_sg_include_stscntrl_strm 0 \
        CONFIG.c_sg_length_width 26 CONFIG.c_addr_width $address_bits]
    if {$stream in $inputs} {
        add_cell axi_dma $dma [concat $settings CONFIG.c_include_s2mm 0 \
            CONFIG.c_m_axi_mm2s_data_width @@memory_bits CONFIG.c_m_axis_mm2s_tdata_width @@port_bits]
        join_bus $dma/M_AXIS_MM2S core/$stream
        join_bus $dma/M_AXI_MM2S [format memory/S%02d_AXI $index]
        lappend clocked $dma/m_axi_mm2s_aclk
    } else {
        # Vivado takes this DMA's widths from the stream that drives it.
        add_cell axi_dma $dma [concat $settings CONFIG.c_include_mm2s 0]
        join_bus core/$stream $dma/S_AXIS_S2MM
        join_bus $dma/M_AXI_S2MM [format memory/S%02d_AXI $index]
        lappend clocked $dma/m_axi_s2mm_aclk
    }
    join_bus [format control/M%02d_AXI $index] $dma/S_AXI_LITE
    lappend clocked $dma/s_axi_lite_aclk
    lappend released $dma/axi_resetn
    incr index
}
@@{memory}join_wire $clock $clocked
join_wire $reset resets/ext_reset_in
join_wire resets/peripheral_aresetn $released
assign_bd_address
validate_bd_design
save_bd_design
# The processor's dividers may not make the requested clock exactly.
set mhz [expr {[get_property CONFIG.FREQ_HZ [get_bd_pins $clock]] / 1e6}]

puts "hwexport: implementation"
make_wrapper -files [get_files system.bd] -top -import
set_property top system_wrapper [current_fileset]
update_compile_order -fileset sources_1
launch_runs impl_1 -to_step write_bitstream -jobs 4
wait_on_run impl_1
if {[get_property PROGRESS [get_runs impl_1]] ne "100%"} {
    error "The implementation failed. The logs are in $project/overlay.runs."
}
set slack [get_property STATS.WNS [get_runs impl_1]]
puts [format "hwexport: reaches %.2f of %.2f MHz" [expr {1000 / (1000 / $mhz - $slack)}] $mhz]
if {$slack < 0 || [get_property STATS.WHS [get_runs impl_1]] < 0} {
    error "The design misses its timing. Export again with a lower --clock."
}

# PYNQ wants both files under one name.
file copy $project/overlay.runs/impl_1/system_wrapper.bit $here/@@top.bit
set handoff [glob -directory $project overlay.*/sources_1/bd/system/hw_handoff/system.hwh]
file copy [lindex $handoff 0] $here/@@top.hwh
