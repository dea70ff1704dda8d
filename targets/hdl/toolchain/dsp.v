// One DSP of a cascade: sum = a * b + given. The next DSP is given `onward`.
// Define USE_$cell to get that primitive, as syn/yosys.ys does: Yosys infers no cascades.
(* use_dsp = "yes" *)
module $name #(
    parameter A_WIDTH = 2,
    parameter B_WIDTH = 2,
    parameter WIDTH = 4,
    parameter INPUT_REGISTERS = 1,  // 1 or 2
    parameter SUM_REGISTERS = 1,  // 0 or 1
    parameter FIRST = 1  // `given` is a constant, and not another DSP's `onward`
) (
    input wire clk,
    input wire enable_early,
    input wire enable_operands,
    input wire enable_product,
    input wire enable_sum,
    input wire signed [A_WIDTH-1:0] a,
    input wire signed [B_WIDTH-1:0] b,
    input wire [47:0] given,
    output wire signed [WIDTH-1:0] sum,
    output wire [47:0] onward
);
  /* verilator lint_off WIDTH */
`ifdef USE_$cell
  wire [29:0] wide_a = a;
  wire [17:0] wide_b = b;
  wire [47:0] p;
  assign sum = p[WIDTH-1:0];
  $cell #(
      .AREG(INPUT_REGISTERS), .ACASCREG(INPUT_REGISTERS),
      .BREG(INPUT_REGISTERS), .BCASCREG(INPUT_REGISTERS),
      .MREG(1), .PREG(SUM_REGISTERS), .CREG(0), .DREG(0), .ADREG(0),
      .INMODEREG(0), .OPMODEREG(0), .ALUMODEREG(0), .CARRYINREG(0), .CARRYINSELREG(0)
  ) dsp (
      .CLK(clk), .A(wide_a), .B(wide_b), .P(p), .PCOUT(onward),
      .C(FIRST ? given : 48'd0), .PCIN(FIRST ? 48'd0 : given),
      .OPMODE(FIRST ? $bits'b011_01_01 : $bits'b001_01_01),  // the product, plus C or PCIN
      .INMODE(5'd0), .ALUMODE(4'd0), .CARRYINSEL(3'd0), .CARRYIN(1'b0),
      .ACIN(30'd0), .BCIN(18'd0), .CARRYCASCIN(1'b0), .MULTSIGNIN(1'b0),
      .CEA1(enable_early), .CEA2(enable_operands), .CEB1(enable_early), .CEB2(enable_operands),
      .CEM(enable_product), .CEP(enable_sum), .CEC(1'b0), .CED(1'b0), .CEAD(1'b0),
      .CEINMODE(1'b0), .CECTRL(1'b0), .CEALUMODE(1'b0), .CECARRYIN(1'b0),
      .RSTA(1'b0), .RSTB(1'b0), .RSTC(1'b0), .RSTD(1'b0), .RSTM(1'b0), .RSTP(1'b0),
      .RSTINMODE(1'b0), .RSTCTRL(1'b0), .RSTALUMODE(1'b0), .RSTALLCARRYIN(1'b0)
  );
`else
  reg signed [A_WIDTH-1:0] early_a = 0, held_a = 0;
  reg signed [B_WIDTH-1:0] early_b = 0, held_b = 0;
  reg signed [WIDTH-1:0] product = 0, held_sum = 0;
  wire signed [WIDTH-1:0] next_sum = product + $signed(given[WIDTH-1:0]);
  always @(posedge clk) begin
    if (enable_early) begin
      early_a <= a;
      early_b <= b;
    end
    if (enable_operands) begin
      held_a <= INPUT_REGISTERS > 1 ? early_a : a;
      held_b <= INPUT_REGISTERS > 1 ? early_b : b;
    end
    if (enable_product) product <= held_a * held_b;
    if (enable_sum) held_sum <= next_sum;
  end
  assign sum = SUM_REGISTERS ? held_sum : next_sum;
  assign onward = sum;
`endif
  /* verilator lint_on WIDTH */
endmodule
