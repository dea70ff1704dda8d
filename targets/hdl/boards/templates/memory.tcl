
# The core's own master has a second port of the processor to itself. A GPIO drives its base
# address on channel 1, and reads its error flag on channel 2.
set_property -dict $weights_settings [get_bd_cells ps]
add_cell smartconnect weights {CONFIG.NUM_SI 1 CONFIG.NUM_MI 1}
join_bus core/m_axi weights/S00_AXI
join_bus weights/M00_AXI $weights_port
add_cell axi_gpio dram_control {CONFIG.C_GPIO_WIDTH 32 CONFIG.C_ALL_OUTPUTS 1 CONFIG.C_IS_DUAL 1
    CONFIG.C_GPIO2_WIDTH 1 CONFIG.C_ALL_INPUTS_2 1}
set_property CONFIG.NUM_MI [expr {$index + 1}] [get_bd_cells control]
join_bus [format control/M%02d_AXI $index] dram_control/S_AXI
join_wire dram_control/gpio_io_o core/dram_base
join_wire core/dram_error dram_control/gpio2_io_i
lappend clocked weights/aclk $weights_clock dram_control/s_axi_aclk
lappend released weights/aresetn dram_control/s_axi_aresetn

