add_cell processing_system7 ps {}
apply_bd_automation -rule xilinx.com:bd_rule:processing_system7 \
    -config {make_external "FIXED_IO, DDR" apply_board_preset "1"} [get_bd_cells ps]
set_property -dict {
    CONFIG.PCW_USE_M_AXI_GP0 1
    CONFIG.PCW_USE_S_AXI_HP0 1
    CONFIG.PCW_FPGA0_PERIPHERAL_FREQMHZ @@mhz
} [get_bd_cells ps]
set clock ps/FCLK_CLK0
set reset ps/FCLK_RESET0_N
set control_port ps/M_AXI_GP0
set memory_port ps/S_AXI_HP0
set clocked {ps/M_AXI_GP0_ACLK ps/S_AXI_HP0_ACLK}
set address_bits 32
set weights_settings {CONFIG.PCW_USE_S_AXI_HP2 1}
set weights_port ps/S_AXI_HP2
set weights_clock ps/S_AXI_HP2_ACLK
