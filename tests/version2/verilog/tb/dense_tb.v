// A self-checking bench for dense. It prints PASS, or FAIL and stops with an error.
// Run it in rtl/, where the ROMs' files are:
//   iverilog -o ../tb/bench.vvp ../tb/dense_tb.v dense.v dense_memories.v && vvp ../tb/bench.vvp

module dense_tb;
  parameter VECTORS = "../tb/";
  localparam SAMPLES = 8;

  reg aclk = 0, aresetn = 0;
  reg [63:0] cycle = 0;
  always #5 aclk = !aclk;

  wire [7:0] s_axis_x_tdata;
  wire s_axis_x_tvalid, s_axis_x_tready, s_axis_x_tlast;
  dense_tb_source #({VECTORS, "dense_s_axis_x.mem"}, 8, 4, SAMPLES, 1)
      s_axis_x (aclk, aresetn, s_axis_x_tdata, s_axis_x_tvalid, s_axis_x_tready, s_axis_x_tlast);

  wire [7:0] m_axis_y_tdata;
  wire m_axis_y_tvalid, m_axis_y_tready, m_axis_y_tlast, m_axis_y_done, m_axis_y_wrong;
  dense_tb_sink #({VECTORS, "dense_m_axis_y.mem"}, 8, 3, SAMPLES, 2, 1)
      m_axis_y (aclk, aresetn, m_axis_y_tdata, m_axis_y_tvalid, m_axis_y_tready, m_axis_y_tlast, m_axis_y_done, m_axis_y_wrong);

  dense core (
      .aclk(aclk),
      .aresetn(aresetn),
      .s_axis_x_tdata(s_axis_x_tdata),
      .s_axis_x_tvalid(s_axis_x_tvalid),
      .s_axis_x_tready(s_axis_x_tready),
      .s_axis_x_tlast(s_axis_x_tlast),
      .m_axis_y_tdata(m_axis_y_tdata),
      .m_axis_y_tvalid(m_axis_y_tvalid),
      .m_axis_y_tready(m_axis_y_tready),
      .m_axis_y_tlast(m_axis_y_tlast)
  );

  always @(posedge aclk) begin
    cycle <= cycle + 1;
    aresetn <= cycle > 2;
    if (m_axis_y_wrong || cycle > 64'd1640) begin
      $display("FAIL in cycle %0d", cycle);
      $fatal(1);
    end else if (m_axis_y_done) begin
      $display("PASS: %0d samples", SAMPLES);
      $finish;
    end
  end
endmodule

// Sends the beats of a file: the first sample at full rate, and the others with gaps.
module dense_tb_source #(
    parameter FILE = "", WIDTH = 8, BEATS = 1, SAMPLES = 1, SEED = 1
) (
    input wire aclk,
    input wire aresetn,
    output reg [WIDTH-1:0] tdata = 0,
    output reg tvalid = 0,
    input wire tready,
    output reg tlast = 0
);
  reg [WIDTH-1:0] beats[0:BEATS*SAMPLES-1];
  reg [31:0] noise = SEED;
  integer sent = 0;
  initial $readmemh(FILE, beats);
  always @(posedge aclk) begin
    noise <= noise * 1664525 + 1013904223;
    if (aresetn && (!tvalid || tready)) begin
      tvalid <= 0;
      if (sent < BEATS * SAMPLES && (sent < BEATS || noise[31:30] != 0)) begin
        tdata  <= beats[sent];
        tvalid <= 1;
        tlast  <= sent % BEATS == BEATS - 1;
        sent   <= sent + 1;
      end
    end
  end
endmodule

// Compares beats with those of a file, and stalls after the first sample.
module dense_tb_sink #(
    parameter FILE = "", WIDTH = 8, BEATS = 1, SAMPLES = 1, SEED = 1, STALLS = 1
) (
    input wire aclk,
    input wire aresetn,
    input wire [WIDTH-1:0] tdata,
    input wire tvalid,
    output wire tready,
    input wire tlast,
    output wire done,
    output reg wrong = 0
);
  reg [WIDTH-1:0] beats[0:BEATS*SAMPLES-1];
  reg [31:0] noise = SEED;
  integer taken = 0;
  initial $readmemh(FILE, beats);
  assign tready = !STALLS || taken < BEATS || noise[31:30] != 0;
  assign done   = taken >= BEATS * SAMPLES;
  always @(posedge aclk) begin
    noise <= noise * 1664525 + 1013904223;
    if (aresetn && tvalid && tready) begin
      taken <= taken + 1;
      if (!done && (tdata !== beats[taken] || tlast !== (taken % BEATS == BEATS - 1))) begin
        $display("%m, sample %0d, beat %0d: expected %h, found %h with tlast %b", taken / BEATS,
                 taken % BEATS, beats[taken], tdata, tlast);
        wrong <= 1;
      end
    end
  end
endmodule
