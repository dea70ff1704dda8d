add_cell zynq_ultra_ps_e ps {}
apply_bd_automation -rule xilinx.com:bd_rule:zynq_ultra_ps_e \
    -config {apply_board_preset "1"} [get_bd_cells ps]
set_property -dict {
    CONFIG.PSU__USE__M_AXI_GP0 1
    CONFIG.PSU__USE__M_AXI_GP1 0
    CONFIG.PSU__USE__M_AXI_GP2 0
    CONFIG.PSU__USE__S_AXI_GP2 1
    CONFIG.PSU__CRL_APB__PL0_REF_CTRL__FREQMHZ @@mhz
} [get_bd_cells ps]
set clock ps/pl_clk0
set reset ps/pl_resetn0
set control_port ps/M_AXI_HPM0_FPD
set memory_port ps/S_AXI_HP0_FPD
set clocked {ps/maxihpm0_fpd_aclk ps/saxihp0_fpd_aclk}
set address_bits 64
set weights_settings {CONFIG.PSU__USE__S_AXI_GP3 1}
set weights_port ps/S_AXI_HP1_FPD
set weights_clock ps/saxihp1_fpd_aclk
