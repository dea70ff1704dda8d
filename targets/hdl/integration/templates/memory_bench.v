
// External memory that starts with the image. It serves one burst each way at a time, with gaps.
module @@{top}_tb_memory #(
    parameter FILE = "", BASE = 0, SIZE = 1, BYTES = 4
) (
    input wire aclk, aresetn,
    input wire [31:0] m_axi_araddr, m_axi_awaddr,
    input wire [7:0] m_axi_arlen,
    input wire [8*BYTES-1:0] m_axi_wdata,
    input wire [BYTES-1:0] m_axi_wstrb,
    input wire m_axi_arvalid, m_axi_rready, m_axi_awvalid, m_axi_wvalid, m_axi_wlast, m_axi_bready,
    output reg [8*BYTES-1:0] m_axi_rdata = 0,
    output reg m_axi_rvalid = 0, m_axi_rlast = 0, m_axi_bvalid = 0,
    output wire m_axi_arready, m_axi_awready, m_axi_wready, m_axi_rid, m_axi_bid,
    output wire [1:0] m_axi_rresp, m_axi_bresp
);
  reg [7:0] cells[0:SIZE-1];
  reg [31:0] noise = 1, read_at = 0, write_at = 0;
  reg [8:0] unread = 0;
  reg writing = 0;
  integer file, count, n;
  initial begin
    for (n = 0; n < SIZE; n = n + 1) cells[n] = 8'ha5;
    file  = $fopen(FILE, "rb");
    count = $fread(cells, file);
  end
  assign m_axi_arready = unread == 0;
  assign m_axi_awready = !writing && !m_axi_bvalid;
  assign m_axi_wready = writing && noise[31:29] != 0;
  assign {m_axi_rid, m_axi_bid, m_axi_rresp, m_axi_bresp} = 0;
  always @(posedge aclk) if (aresetn) begin
    noise <= noise * 1664525 + 1013904223;
    if (m_axi_arvalid && m_axi_arready) begin
      read_at <= m_axi_araddr - BASE;
      unread  <= m_axi_arlen + 9'd1;
    end
    if (m_axi_rready) m_axi_rvalid <= 0;
    if (unread != 0 && (!m_axi_rvalid || m_axi_rready) && noise[28:26] != 0) begin
      for (n = 0; n < BYTES; n = n + 1) m_axi_rdata[8*n+:8] <= cells[read_at+n];
      m_axi_rvalid <= 1;
      m_axi_rlast <= unread == 1;
      read_at <= read_at + BYTES;
      unread <= unread - 9'd1;
    end
    if (m_axi_awvalid && m_axi_awready) begin
      write_at <= m_axi_awaddr - BASE;
      writing  <= 1;
    end
    if (m_axi_bready) m_axi_bvalid <= 0;
    if (m_axi_wvalid && m_axi_wready) begin
      for (n = 0; n < BYTES; n = n + 1) if (m_axi_wstrb[n]) cells[write_at+n] = m_axi_wdata[8*n+:8];
      write_at <= write_at + BYTES;
      writing <= !m_axi_wlast;
      m_axi_bvalid <= m_axi_wlast;
    end
  end
endmodule
